"""Translates one kernel of NVRTC's PTX into C++, with a call of instructions.h for each instruction.

A thread becomes a function that returns at each barrier and shuffle, and is resumed there. So its registers live
outside it.
"""

import re

# Modifiers that ask for what C++ does anyway, or that allow less than that.
_IMPLIED = {"rn", "lo", "uni", "nc", "approx", "ftz", "global", "sync"}
_TYPE = re.compile(r"[usbf]\d+|pred")
_FUNCTION = re.compile(r"^(?:\.visible )?\.(?:entry|func) +(?:\([^)]*\) )?(\w+)\(([^{;]*)\{\n(.*?)\n\}", re.S | re.M)


def _listed(operand):
    """The parts of a vector such as {%r1, %r2}, or a lone operand."""
    return [part.strip() for part in operand.strip("{}").split(",")]


class _Function:
    """A kernel, or a function that it calls. The parameters of such a call count as registers."""

    def __init__(self, name, header, body, is_kernel):
        self.name, self.callees = name, set()
        self._argument = f"{name}_param_0" if is_kernel else None
        self._registers, self._barriers, self._sites = {}, 0, 0
        for parameter in [] if is_kernel else ["func_retval0", *re.findall(rf"{name}_param_\d+", header)]:
            self._register(parameter)
        statements = re.findall(r"\$\w+:|[^;\s{}][^;]*;", re.sub(r"//.*", "", body))
        self._lines = [self._statement(" ".join(text.rstrip(";").split())) for text in statements if text[0] != "."]

    @property
    def register_count(self):
        return len(self._registers)

    def source(self):
        jumps = [f"if (thread.position == {n}) goto barrier_{n};" for n in range(1, self._barriers + 1)]
        head = f"static int {self.name}(const Thread& thread, Bits* __restrict r) {{"
        sites = f"static thread_local Site sites[{self._sites + 1}]; Site* const site = sites;"
        return "\n".join([head, sites, *jumps, *self._lines, "return finished;", "}"])

    def _register(self, name):
        return f"r[{self._registers.setdefault(name, len(self._registers))}]"

    def _value(self, operand):
        special = {"%tid.x": "thread.index", "%ctaid.x": "thread.block", self._argument: "thread.argument"}
        if operand in special:
            return special[operand]
        if operand.startswith("_ZZ"):  # the one variable in shared memory
            return "0"
        if re.match(r"0[fd]", operand):  # a float's bits
            return f"0x{operand[2:]}ull"
        if re.match(r"-?\d", operand):
            return f"{operand.rstrip('U')}ull"
        if re.fullmatch(r"%(p|rs|r|rd|f|fd)\d+|%?te?mp\w*", operand):
            return self._register(operand)
        raise NotImplementedError(f"the simulated device does not know the operand {operand}")

    def _statement(self, text):
        if text.endswith(":"):
            return f"{text.removeprefix('$')};"
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
        code = self._instruction(opcode, [part.strip() for part in re.findall(r"\{[^}]*\}|[^,\s][^,]*", rest)])
        return f"if ({negated}{self._register(guard)}) {{ {code} }}" if guard else f"{{ {code} }}"

    def _instruction(self, opcode, operands):
        name, *suffixes = opcode.split(".")
        types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        modifiers = [suffix for suffix in suffixes if suffix not in types and suffix not in _IMPLIED]
        if name == "ret":
            return "return finished;"
        if name == "bra":
            return f"goto {operands[0].removeprefix('$')};"
        if name in ("bar", "barrier"):
            return self._wait()
        if opcode == "shfl.sync.bfly.b32":
            return self._shuffle(*operands)
        if name == "call":
            return self._call(*re.findall(r"\w+", " ".join(operands)))
        if name == "ld":
            return self._access(types[0], modifiers, operands[1], _listed(operands[0]), writes=False)
        if name == "st":
            return self._access(types[0], modifiers, operands[0], _listed(operands[1]), writes=True)
        if name == "cvta":
            shift = "" if "shared" not in modifiers else " - thread.shared" if "to" in modifiers else " + thread.shared"
            return f"{self._register(operands[0])} = {self._value(operands[1])}{shift};"
        if name == "mov" and "{" in "".join(operands):
            return self._repack(int(types[0][1:]), *map(_listed, operands))
        function = "_".join([name, *modifiers]) + ("_" if name in ("and", "or", "xor", "not") else "")
        arguments = ", ".join(map(self._value, operands[1:]))
        return f"{self._register(operands[0])} = {function}<{', '.join(types)}>({arguments});"

    def _wait(self):
        self._barriers += 1
        return f"return {self._barriers}; barrier_{self._barriers}:;"

    def _shuffle(self, results, offered, distance, _, members):
        """The second of the results, if there is one, says that the partner exists."""
        offer = ", ".join(f"u32({self._value(one)})" for one in (offered, distance, members))
        received, *is_valid = map(self._register, results.split("|"))
        stores = [f"{received} = thread.shuffle->received;", *(f"{flag} = 1;" for flag in is_valid)]
        return " ".join([f"*thread.shuffle = {{{offer}}};", self._wait(), *stores])

    def _call(self, result, callee, *arguments):
        self.callees.add(callee)
        first = ", ".join(["0", *map(self._register, arguments)])
        return f"Bits own[{callee}_registers] = {{{first}}}; {callee}(thread, own); {self._register(result)} = own[0];"

    def _access(self, kind, modifiers, place, values, writes):
        base, _, offset = place.strip("[]").partition("+")
        if "param" in modifiers and base != self._argument and not base.startswith("%"):
            parameter, value = self._register(base), self._value(values[0])
            return f"{parameter} = {value};" if writes else f"{value} = {parameter};"
        address = f"{self._value(base)} + {offset or 0}"
        address = f"thread.shared + u32({address})" if "shared" in modifiers else address
        self._sites += 1
        pointer = f"auto* p = checked<{kind}, {len(values)}>(thread, site[{self._sites}], {address}, {int(writes)});"
        form = "p[{index}] = as<{kind}>({value});" if writes else "{value} = bits(p[{index}]);"
        moves = [form.format(index=index, kind=kind, value=self._value(value)) for index, value in enumerate(values)]
        return " ".join([pointer, *moves])

    def _repack(self, width, targets, sources):
        """A `mov` that joins several registers into one, or splits one."""
        narrow, wide = width // len(sources), width // len(targets)
        whole = " | ".join(f"Bits(u{narrow}({self._value(one)})) << {i * narrow}" for i, one in enumerate(sources))
        parts = [f"{self._register(one)} = u{wide}(whole >> {i * wide});" for i, one in enumerate(targets)]
        return " ".join([f"const Bits whole = {whole};", *parts])


def to_cpp(ptx, name):
    """The source of a library whose symbol `kernel` is that kernel, as kernel.h describes it."""
    texts = {found[1]: found.groups() for found in _FUNCTION.finditer(ptx)}
    kernel, (_, header, body) = _Function(*texts[name], is_kernel=True), texts[name]
    lines = ['#include "instructions.h"', "namespace simulated::ptx {"]
    for callee in (_Function(*texts[callee], is_kernel=False) for callee in sorted(kernel.callees)):
        lines += [f"constexpr int {callee.name}_registers = {callee.register_count};", callee.source()]
    shared = re.search(r"\.shared .*\[(\d+)\]", body)
    sizes = (
        kernel.register_count,
        re.search(r"_param_0\[(\d+)\]", header)[1],
        shared[1] if shared else 0,
        re.search(r"\.maxntid (\d+)", header)[1],
    )
    lines += [kernel.source(), f'extern "C" const Kernel kernel = {{{name}, {", ".join(map(str, sizes))}}};', "}"]
    return "\n".join(lines)
