"""Models, callables and operator suites, each built as a step that can be counted and timed."""
