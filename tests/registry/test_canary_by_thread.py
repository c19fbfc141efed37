"""A canary by thread goes by the root run's thread, and says so when only a child run has one."""

import pytest

from agentroster import Release

THREADS = [f"thread-{number}" for number in range(40)]


def release(registry, **canary):
    registry.prompts.register("tone@1", "brief")
    registry.prompts.register("tone@2", "kind")
    registry.prompts.register("tone", Release("1", canary="2", **canary))


def tones_in_children(registry, **of_the_root):
    tones = set()
    with registry.run(**of_the_root):
        tones.add(registry.prompts["tone"])
        for thread in THREADS:
            with registry.run(thread_id=thread):
                tones.add(registry.prompts["tone"])
    return tones


@pytest.mark.parametrize("percent", [50, lambda: 50])
def test_threads_that_only_children_name_keep_the_root_runs_version_and_are_warned_of_once(registry, caplog, percent):
    release(registry, percent=percent, by="thread")
    assert tones_in_children(registry) == {"brief"}
    (warning,) = caplog.messages
    assert 'prompt:tone is by="thread"' in warning
    assert "Give thread_id to the root run" in warning


@pytest.mark.parametrize(
    ("percent", "by", "thread_id"),
    [(50, "thread", "t"), (0, "thread", None), (100, "thread", None), (50, "user", None)],
)
def test_there_is_no_warning_where_a_childs_thread_could_make_no_difference(registry, caplog, percent, by, thread_id):
    release(registry, percent=percent, by=by)
    assert len(tones_in_children(registry, thread_id=thread_id)) == 1
    assert caplog.messages == []
