"""Renders a command's page in a second process.

Importing Matplotlib and compiling the templates take longer than the rest of the page. The worker
does both while the analysis runs.
"""

import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING

from nscommon.diagnostics import WARNING_CODES

if TYPE_CHECKING:
    from nscommon.document import Document


class PageWorker:
    """Call `submit_document`, `get_page`, then `close`. Without a process, `get_page` renders."""

    def __init__(self) -> None:
        self._process: BaseProcess | None = None
        self._has_page = False
        # Forking is safe only on Linux, and only before a library has started threads.
        can_fork = sys.platform == "linux" and "numpy" not in sys.modules
        if can_fork and len(os.sched_getaffinity(0)) > 1:
            with suppress(OSError):
                self._start_process()

    def _start_process(self) -> None:
        self._connection, worker_connection = multiprocessing.Pipe()
        arguments = (worker_connection, self._connection)
        process = multiprocessing.get_context("fork").Process(target=_run_worker, args=arguments)
        with worker_connection:
            process.start()
        self._process = process

    def submit_document(self, document: "Document") -> None:
        """Keep `document`, and send it to the worker process if there is one."""
        self._document = document
        if self._process:
            with suppress(OSError):
                self._connection.send((replace(document, data={}), WARNING_CODES))

    def get_page(self) -> str:
        """Wait for the worker's HTML; render in this process if it failed or is absent."""
        if self._process:
            with suppress(EOFError, OSError):
                page: str = self._connection.recv()
                self._has_page = True
                return page
        # If the document made the worker fail, this raises the same exception.
        from nscommon.render.html import to_html

        return to_html(self._document)

    def close(self) -> None:
        """Join the worker, terminating it first if its page was not received."""
        if self._process:
            self._connection.close()
            if not self._has_page:
                self._process.terminate()  # The command's SIGTERM handler lets it clean up.
            self._process.join()


def _run_worker(connection: Connection, parent_connection: Connection) -> None:
    """Receive one document and send back its HTML; exit silently on any error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent_connection.close()  # So that `recv` ends if the parent is killed.
    with suppress(Exception):
        from nscommon.render.html import preload_renderer, to_html

        preload_renderer()
        document, warning_codes = connection.recv()
        WARNING_CODES.update(warning_codes)
        connection.send(to_html(document))
