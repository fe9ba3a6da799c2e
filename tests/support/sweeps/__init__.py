"""Sweeps over other people's models, which `scripts/sweep` runs.

A *cell* is one program in one variant and one precision. It runs through a real Trainer under our plugin, and is
compared with the same program in float32, and under Lightning's plugin of the same precision.

A sweep is a module, `modules` or `architectures`, that defines these names:

- `VARIANTS`, and `PRECISIONS`, which are those that run by default;
- `names()`, which lists what it can test;
- `cases(name, options)`, which yields the cases of one name;
- `note(options)`, which says what these options leave out;
- `program(case, options)`, which builds a case's `Program` anew, and always alike.
"""
