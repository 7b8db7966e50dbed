"""Decides which cases run, and says what it has left out. Nothing else drops a test."""

import zlib

import pytest

_LEFT_OUT = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, also those that are marked `full`")
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="of each test, the first case and one in N of the others"
    )


@pytest.hookimpl(trylast=True)  # after `-k` and `-m`
def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    share, kept, tests = config.getoption("--one-in"), [], set()
    usual = [item for item in items if not item.get_closest_marker("full")]
    for item in usual:
        test = item.nodeid.partition("[")[0]
        if test not in tests or zlib.crc32(item.nodeid.encode()) % share == 0:
            kept.append(item)
        tests.add(test)
    reasons = {"marked `full`": len(items) - len(usual), f"by `--one-in {share}`": len(usual) - len(kept)}
    if left_out := " and ".join(f"{count} {reason}" for reason, count in reasons.items() if count):
        config.stash[_LEFT_OUT] = f"Of {len(items)} cases, these are left out: {left_out}. `--full` runs all."
        getattr(config, "workeroutput", {})["left out"] = config.stash[_LEFT_OUT]
        config.hook.pytest_deselected(items=list(set(items) - set(kept)))
        items[:] = kept


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect."""
    if said := getattr(node, "workeroutput", {}).get("left out"):
        node.config.stash[_LEFT_OUT] = said


def pytest_terminal_summary(terminalreporter, config):
    if _LEFT_OUT in config.stash:
        terminalreporter.write_line(config.stash[_LEFT_OUT])
