from npu.operators import checks


def pytest_generate_tests(metafunc):
    """A test that takes a `dtype` without naming any gets BF16, or with `--all` each float."""
    explicit = (mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "dtype" in metafunc.fixturenames and not any("dtype" in names for names in explicit):
        dtypes = checks.FLOATS if metafunc.config.getoption("--all") else checks.FLOATS[:1]
        metafunc.parametrize("dtype", dtypes, ids=str)
