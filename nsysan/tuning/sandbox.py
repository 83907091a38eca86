"""Executes a command so that the kernel keeps its writes from the user's files. Linux only.

    python -I -S sandbox.py overlay|landlock SCRATCH_DIRECTORY WRITABLE_DIRECTORY... -- COMMAND...

It runs as a script, because it changes its own namespaces and then becomes the command.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import re
import shutil
import struct
import sys
from collections.abc import Sequence
from pathlib import Path

# These system call numbers are the same on all architectures.
_MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT = (
    442,
    444,
    445,
    446,
)
_MS_RDONLY, _MS_REMOUNT = 1, 1 << 5
_MS_BIND, _MS_REC, _MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
_AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = -100, 0x8000, 1
_PR_SET_NO_NEW_PRIVS = 38
_LANDLOCK_WRITE_FILE, _LANDLOCK_TRUNCATE = 1 << 1, 1 << 14
_LANDLOCK_ALL_WRITES = _LANDLOCK_WRITE_FILE | _LANDLOCK_TRUNCATE | sum(1 << n for n in range(4, 14))
"""Bits 4 to 13 are the rights to remove, create and move. Truncation needs Linux 6.2."""
_KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")
_SOCKET_DIRECTORY = "/run"
"""It holds the sockets of NVIDIA's daemons, to which an overlay does not connect."""
_MAX_COPIED_BYTES = 2**20
_MAX_MIRRORED_ENTRY_COUNT = 500

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _run_syscall(number: int, *arguments: int | bytes) -> int:
    values = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return _check_result(_libc.syscall(ctypes.c_long(number), *values))


def _attach_mount(
    source: str | Path, target: Path, flags: int = 0, kind: str = "", options: str = ""
) -> None:
    source_bytes, target_bytes = os.fsencode(source), os.fsencode(target)
    flags_value = ctypes.c_ulong(flags)
    _check_result(
        _libc.mount(source_bytes, target_bytes, kind.encode(), flags_value, os.fsencode(options))
    )


class _OverlayRoot:
    """A copy-on-write view of the whole file system, whose changes are kept in memory."""

    def __init__(self, staging_directory: Path, is_in_user_namespace: bool) -> None:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
        self._mount_points = {_unescape_path(line.split()[4]) for line in lines}
        self._options = ",userxattr" if is_in_user_namespace else ""
        self._layer_numbers = itertools.count()
        staging_directory.mkdir(exist_ok=True)
        _attach_mount("tmpfs", staging_directory, kind="tmpfs")
        os.chdir(staging_directory)
        self.path = staging_directory / "root"
        self.path.mkdir()

    def get_target(self, source: Path) -> Path:
        return self.path / source.relative_to("/")

    def mirror_path(self, source: Path) -> None:
        """Make `source` appear in the new root: copy-on-write if possible, else read-only."""
        target = self.get_target(source)
        if str(source) in _KERNEL_DIRECTORIES:
            _attach_mount(source, target, _MS_BIND | _MS_REC)
            return
        nested = {path for path in self._mount_points if source in path.parents}
        if str(source) == _SOCKET_DIRECTORY or not source.is_dir():
            self._bind_read_only(source)
        elif self._try_overlay(source):
            for path in nested:
                if nested.isdisjoint(path.parents):
                    with contextlib.suppress(PermissionError, FileNotFoundError):
                        self.mirror_path(path)
        elif nested and len(entries := list(source.iterdir())) <= _MAX_MIRRORED_ENTRY_COUNT:
            # In a user namespace, a directory that contains a mount point cannot be a layer.
            _attach_mount("tmpfs", target, kind="tmpfs")
            for entry in entries:
                with contextlib.suppress(PermissionError, FileNotFoundError):
                    self._mirror_entry(entry)
        else:
            self._bind_read_only(source)

    def _mirror_entry(self, source: Path) -> None:
        target = self.get_target(source)
        if source.is_symlink():
            target.symlink_to(source.readlink())
        elif source.is_file() and source.stat().st_size <= _MAX_COPIED_BYTES:
            shutil.copy2(source, target)
        else:
            target.mkdir() if source.is_dir() else target.touch()
            self.mirror_path(source)

    def _try_overlay(self, source: Path) -> bool:
        number = next(self._layer_numbers)
        # Relative names and a descriptor need no escaping in the mount options.
        upper, work = Path(f"upper{number}"), Path(f"work{number}")
        upper.mkdir()
        work.mkdir()
        descriptor = os.open(source, os.O_PATH)
        layers = f"lowerdir=/proc/self/fd/{descriptor},upperdir={upper},workdir={work}"
        try:
            _attach_mount("overlay", self.get_target(source), 0, "overlay", layers + self._options)
        except OSError:
            return False
        finally:
            os.close(descriptor)
        return True

    def _bind_read_only(self, source: Path) -> None:
        target = self.get_target(source)
        _attach_mount(source, target, _MS_BIND | _MS_REC)
        try:
            self._set_read_only(source)
        except OSError as error:  # No caller may suppress this one: the mount is writable.
            raise SystemExit(f"{source}: cannot be made read-only ({error.strerror})") from error

    def _set_read_only(self, source: Path) -> None:
        """Make the mirror of `source` read-only, with the mounts below it."""
        attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
        target = bytes(self.get_target(source))
        try:
            _run_syscall(
                _MOUNT_SETATTR, _AT_FDCWD, target, _AT_RECURSIVE, attributes, len(attributes)
            )
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            # gVisor and Linux before 5.12 have no mount_setattr.
            nested = (path for path in self._mount_points if source in path.parents)
            for path in map(self.get_target, (source, *nested)):
                # A remount must repeat these flags, which have the same values in both calls.
                flags = os.statvfs(path).f_flag & (os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC)
                _attach_mount("", path, flags | _MS_REMOUNT | _MS_BIND | _MS_RDONLY)


def _unescape_path(field: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), field)))


def enter_overlay(scratch_directory: Path, writable_directories: Sequence[Path]) -> None:
    """Change the root to a copy-on-write view, in a mount namespace of this process's own."""
    working_directory, user_id, group_id = Path.cwd(), os.getuid(), os.getgid()
    is_in_user_namespace = False
    try:
        os.unshare(os.CLONE_NEWNS)
    except PermissionError:
        is_in_user_namespace = True
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    _attach_mount("", Path("/"), _MS_REC | _MS_PRIVATE)
    root = _OverlayRoot(scratch_directory / "sandbox", is_in_user_namespace)
    root.mirror_path(Path("/"))
    # A user namespace cannot copy up a directory of another user, such as a project's parent.
    user_directories = {Path.home().resolve(), working_directory} if is_in_user_namespace else ()
    for directory in (Path("/dev/shm"), *sorted(user_directories)):
        if directory.is_dir() and directory != Path("/"):
            root.mirror_path(directory)
    for directory in (scratch_directory, *writable_directories):
        _attach_mount(directory, root.get_target(directory), _MS_BIND)
    os.chroot(root.path)
    os.chdir(working_directory)
    if os.statvfs(".").f_flag & os.ST_RDONLY:
        raise SystemExit("the working directory cannot be overlaid")


def enter_landlock(scratch_directory: Path, writable_directories: Sequence[Path]) -> None:
    """Deny all writes, except to the given directories, devices and shared memory."""
    if Path.cwd().is_relative_to("/dev"):
        raise SystemExit("the working directory is in /dev, which must stay writable")
    ruleset = _run_syscall(_LANDLOCK_CREATE_RULESET, struct.pack("Q", _LANDLOCK_ALL_WRITES), 8, 0)
    rights = dict.fromkeys(map(Path, ("/dev", "/proc")), _LANDLOCK_WRITE_FILE | _LANDLOCK_TRUNCATE)
    for directory in (Path("/dev/shm"), scratch_directory, *writable_directories):
        rights[directory] = _LANDLOCK_ALL_WRITES
    for directory, allowed in rights.items():
        rule = struct.pack("=Qi", allowed, os.open(directory, os.O_PATH))
        _run_syscall(_LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
    _check_result(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _run_syscall(_LANDLOCK_RESTRICT, ruleset, 0)


def main() -> None:
    separator_index = sys.argv.index("--")
    mode, *directories = sys.argv[1:separator_index]
    scratch_directory, *writable_directories = map(Path, directories)
    enter = {"overlay": enter_overlay, "landlock": enter_landlock}[mode]
    enter(scratch_directory, writable_directories)
    command = sys.argv[separator_index + 1 :]
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
