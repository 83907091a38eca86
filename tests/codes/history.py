import nsysan
from tests.nsysan.history.builders import write_marked_run


def _add_profile_to_two_commits(directory):
    profile = write_marked_run(directory)
    for commit in "ab":
        nsysan.history.add("bench", [profile], commit, directory / "history")
    return nsysan.history.show("bench", directory / "history")


CASES = {"repeated_recording": _add_profile_to_two_commits}
