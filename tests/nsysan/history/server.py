"""A temporary PostgreSQL server from Debian's package."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.resources import require_package, skip_or_fail

PASSWORD = "open-sesame"


@dataclass
class PostgresServer:
    port: int

    def build_url(self, database, password=PASSWORD):
        return f"postgresql://team:{password}@127.0.0.1:{self.port}/{database}"

    def create_database(self, name):
        with require_package("psycopg").connect(
            self.build_url("postgres"), autocommit=True
        ) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.build_url(name)


@contextmanager
def start_server():
    require_package("psycopg")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if programs is None:
        skip_or_fail("needs Debian's postgresql package")
    # PostgreSQL refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:

        def run_program(program, *arguments):
            command = [programs.with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(PASSWORD)
        if user:
            shutil.chown(directory, user)
        access = ["--username=team", "--pwfile=password", "--auth=scram-sha-256"]
        run_program("initdb", *access, "--encoding=UTF8", "--no-locale", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off"
        run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)
        try:
            yield PostgresServer(port)
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")
