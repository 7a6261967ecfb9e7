"""Plugins are found through installed metadata, so each case runs in a process of its own."""

import textwrap

import pytest
from programs import run_python

import treadle as tr

STRANGER = """
    import numpy as np
    import treadle as tr
    from treadle.interop import Converter, hookimpl, report_writes

    hook_calls = []

    class Sheet:
        def __init__(self, values):
            self.values, self.writes = values, 0

    def to_sheet(a):
        sheet = Sheet(a.numpy())
        report_writes(a, sheet)
        return sheet

    def count_write(sheet):
        sheet.writes += 1

    @hookimpl
    def treadle_owns(tensor_type):
        hook_calls.append(tensor_type.__name__)
        return issubclass(tensor_type, Sheet)

    @hookimpl
    def treadle_converter():
        hook_calls.append("converter")
        return Converter(
            from_tensor=tr.from_dlpack, to_tensor=to_sheet, prepare=lambda sheet: sheet.values, on_write=count_write
        )

    class Bridge:
        def stream_from(self, stream):
            return f"ours for {stream}"

    @hookimpl
    def treadle_stream_bridge():
        return Bridge()
"""
PRELUDE = """
import logging.handlers, sys, numpy as np, pytest, treadle as tr
logging.getLogger("treadle").addHandler(log := logging.handlers.BufferingHandler(100))
"""
HOOK = "from treadle.interop import hookimpl\n@hookimpl\n"
BROKEN = {
    "crashes": ("raise RuntimeError('no licence file')", "no licence file"),
    "exits": ("raise SystemExit('goodbye')", "goodbye"),
    "lacks": (HOOK + "def treadle_converter():\n    import absent_library", "absent_library"),
    "misspells": (HOOK + "def treadle_convertor(): ...", "treadle_convertor"),
    "mistypes": (HOOK + "def treadle_converter(): return 3", "must return a Converter"),
    "forgets": ("def treadle_converter(): ...", "hookimpl"),
    "doubts": (HOOK + "def treadle_owns(tensor_type): raise KeyError('unsure')", "unsure"),
}


@pytest.fixture
def run(tmp_path):
    def run(script, **plugins):
        metadata = tmp_path / "stranger-1.2.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1.2\n")
        entries = "".join(f"{name} = {name.replace('-', '_')}_plugin\n" for name in plugins)
        (metadata / "entry_points.txt").write_text(f"[treadle]\n{entries}")
        for name, source in plugins.items():
            (tmp_path / f"{name.replace('-', '_')}_plugin.py").write_text(textwrap.dedent(source))
        assert run_python("-c", PRELUDE + textwrap.dedent(script), PYTHONPATH=tmp_path).stderr == ""

    return run


def test_nothing_is_imported_before_it_is_needed(run):
    script = """
        frameworks = {"torch", "jax", "jaxlib", "paddle"}
        tr.from_dlpack(np.zeros(2)).fill_(1.0)
        assert {"from_torch", "to_sheets", "zeros"} <= set(dir(tr))
        assert not hasattr(tr, "from_nowhere") and not hasattr(tr, "__wrapped__")
        assert not (frameworks | {"treadle_torch", "sheets_plugin"}) & sys.modules.keys()
        tr.from_dlpack(bytearray(2))  # every plugin is asked about this type
        assert "treadle_torch" in sys.modules and not frameworks & sys.modules.keys()
    """
    run(script, sheets=STRANGER)


def test_a_strangers_plugin_gets_functions_and_rules(run):
    script = """
        from sheets_plugin import Sheet, hook_calls
        sheet = Sheet(np.zeros((2, 3), np.float32))
        for _ in range(3):
            tr.from_sheets(sheet, tr.vec3)[1:].fill_(2.0)
        assert (sheet.values.sum(), sheet.writes) == (6, 3)
        assert hook_calls == ["object", "converter", "Sheet"]

        a = tr.zeros(2)
        kept = [tr.to_sheets(a) for _ in range(40)][::4]
        kept += [tr.to_sheets(a[1:]) for _ in range(40)]
        a.fill_(1.0)
        assert {(sheet.values[-1], sheet.writes) for sheet in kept} == {(1, 1)}

        assert tr.stream_from_sheets("theirs") == "ours for theirs"
        with pytest.raises(AttributeError, match="does not provide"):
            tr.dtype_from_sheets
        sheet.values = Sheet(None)
        with pytest.raises(TypeError, match="not Sheet"):
            tr.from_sheets(sheet)
    """
    run(script, sheets=STRANGER)


def test_broken_plugins_disable_only_themselves_and_say_why(run):
    reasons = {name: reason for name, (_, reason) in BROKEN.items()} | {"torch": "torch", "jax": "jax"}
    script = f"""
        sys.modules.update(torch=None, jax=None, paddle=None)  # as if they were not installed
        from sheets_plugin import Sheet
        assert tr.from_dlpack(Sheet(np.ones(2))).list() == [1, 1]
        states = {{state.name: state for state in tr.interop.plugin_states()}}
        assert states["sheets"] == ("sheets", True, "stranger 1.2")
        for name, reason in {reasons}.items():
            assert not states[name].available and reason in states[name].detail, states[name]
            assert hasattr(tr, "from_" + name)
            with pytest.raises(tr.PluginError, match=f"`{{name}}` is unavailable.*{{reason}}"):
                getattr(tr, "from_" + name)(np.ones(2))
    """
    run(script, sheets=STRANGER, **{name: source for name, (source, _) in BROKEN.items()})


def test_tensors_of_a_broken_plugin_are_not_shared_without_its_rules(run):
    plugin = HOOK + "def treadle_owns(tensor_type): return tensor_type is bytearray\n" + BROKEN["lacks"][0]
    script = """
        with pytest.raises(tr.PluginError, match="absent_library"):
            tr.from_dlpack(bytearray(2))
    """
    run(script, lacks=plugin)


def test_a_name_belongs_to_the_first_distribution_on_the_path(run):
    script = """
        sys.modules.update(jax=None, paddle=None)
        first, second = [state for state in tr.interop.plugin_states() if state.name == "torch"]
        assert first.available and not second.available and "stranger 1.2" in second.detail
        assert tr.from_torch is tr.from_dlpack
    """
    run(script, torch=STRANGER)


def test_a_plugins_tensors_can_be_copied_and_given_to_generic_code(run):
    script = """
        from sheets_plugin import Sheet
        sheet, a = Sheet(np.float32([1, 2])), tr.zeros(2)
        a.assign(sheet)
        assert a.list() == tr.array(sheet).list() == tr.from_dlpack(sheet, copy=True).list() == [1, 2]
        assert tr.len(sheet) == 2 and sheet.writes == 0
    """
    run(script, sheets=STRANGER)


def test_every_owner_of_a_type_adds_its_rules(run):
    greedy = STRANGER.replace("issubclass(tensor_type, Sheet)", "True").replace(
        "prepare=lambda sheet: sheet.values, on_write=count_write", "on_write=lambda _: hook_calls.append('write')"
    )
    script = """
        import aaa_plugin, zzz_plugin
        from sheets_plugin import Sheet
        sheet = Sheet(np.zeros(2))
        tr.from_dlpack(sheet).fill_(1.0)
        assert (sheet.values.sum(), sheet.writes) == (2, 1)
        assert aaa_plugin.hook_calls[-1] == zzz_plugin.hook_calls[-1] == "write"
        assert not tr.from_dlpack(bytearray(2)).writable
    """
    strict = STRANGER.replace("issubclass(tensor_type, Sheet)", "tensor_type is bytearray").replace(
        "prepare=lambda sheet: sheet.values", "read_only=True"
    )
    run(script, aaa=greedy, sheets=STRANGER, strict=strict, zzz=greedy)


def test_a_plugin_that_cannot_tell_its_types_is_disabled_aloud(run):
    flaky = STRANGER.replace("issubclass(tensor_type, Sheet)", "tensor_type is not object and 1 / 0")
    script = """
        assert tr.from_flaky is tr.from_dlpack
        tr.from_dlpack(bytearray(2)), tr.from_dlpack(bytes(2))
        [record] = log.buffer
        assert record.levelname == "WARNING" and "`flaky`" in record.getMessage()
        with pytest.raises(tr.PluginError, match="ZeroDivisionError"):
            tr.from_flaky(bytearray(2))
    """
    run(script, flaky=flaky)


def test_names_that_cannot_give_functions_are_reported(run):
    taken = [name.split("_", 1)[1] for name in tr.__all__ if name.startswith(("from_", "to_"))]
    plugins = dict.fromkeys([*taken, "my-lib"], STRANGER)
    script = f"""
        sys.modules.update(torch=None, jax=None, paddle=None)
        assert {{state.name for state in tr.interop.plugin_states() if "unusable" in state.detail}} == {set(plugins)}
        with pytest.raises(AttributeError, match="ptr="):
            tr.from_ptr
    """
    run(script, **plugins)
