"""Assembles a kernel's PTX into the numbers that run.cpp reads: each operand becomes slots in a register file."""

import ctypes
import re
import struct
from collections import ChainMap, defaultdict
from dataclasses import dataclass
from pathlib import Path

_STATEMENT = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|\.loc\s([^\n]*)|([^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"(\.extern )?\.(shared|global|const|local)\s+\.align (\d+) \.[a-z](\d+)\s+([$\w]+)"
    r"(?:\[(\d*)\])?(?: = \{?([^};]*)\}?)?"
)
_NUMBER = re.compile(r"-?\d[\w.]*")
_WITHOUT_RESULT = ("st", "red", "cp", "bar", "barrier", "prefetch", "stmatrix", "nanosleep", "wgmma", "mbarrier")


@dataclass
class Instruction:
    """An operand is a list of registers' names and constants, with an offset or a label's name."""

    opcode: str
    operands: list[tuple[list[str | int], int | str]]
    guard: str = ""
    is_guard_negated: bool = False
    text: str = ""
    location: str = ""


class Program:
    def __init__(self, ptx):
        self._files = {number: Path(name).name for number, name in re.findall(r'\.file\s+(\d+) "([^"]*)"', ptx)}
        ptx = re.sub(r"//.*", "", ptx).partition("\t.file")[0]
        head, params, body = re.fullmatch(
            r"(.*?)\.entry[^(]*\([^)]* (\w+)\[\d+\]\s*\)[^{]*(.*)", ptx, re.DOTALL
        ).groups()
        self.instructions, self._prologue, self._labels, self._predicates = [], {}, {}, set()
        self._specials, self._addresses, self.buffers = {params: ("params_base", 0)}, {}, []
        self.static_shared_bytes = self._local_bytes = 0
        variables = _VARIABLE.findall(body) + _VARIABLE.findall(head)
        for variable in sorted(variables, key=lambda each: each[0]):  # dynamic shared memory comes last
            if re.search(rf"[\s\[]{re.escape(variable[4])}\b(?!\[)", body):
                self._declare(*variable)
        self._read(body)
        self._first = len(self._prologue)
        self.instructions[:0] = self._prologue.values()

    def describe(self, place):
        """An instruction, with the source line that it came from and the one that inlined that."""
        instruction = self.instructions[place]
        lines = re.findall(r"(?:^|inlined_at )\s*(\d+) (\d+)", instruction.location)
        source = " < ".join(f"{self._files.get(file)}:{line}" for file, line in lines)
        return f"{' '.join(instruction.text.split())[:100]} ({source})"

    def assembled(self):
        slots, constants = self._allocate(), {}

        def slot(value):
            return slots[value] if isinstance(value, str) else ~constants.setdefault(value % 2**64, len(constants))

        lines = []
        for each in self.instructions:
            fields = [each.opcode, slots.get(each.guard, 0), int(each.is_guard_negated), len(each.operands)]
            for values, offset in each.operands:
                place = self._first + self._labels[offset] if isinstance(offset, str) else offset
                fields += [place, len(values), *map(slot, values)]
            lines.append(" ".join(map(str, fields)))
        sizes = (max(slots.values()) + 1, self.static_shared_bytes, self._local_bytes, len(constants), *constants)
        return "\n".join([" ".join(map(str, sizes)), *lines])

    def _declare(self, is_dynamic, space, alignment, bits, name, count, initial):
        size = int(bits) // 8
        if space == "shared":
            self.static_shared_bytes += -self.static_shared_bytes % int(alignment)
            self._specials[name] = ("shared_base", self.static_shared_bytes)
            self.static_shared_bytes += 0 if is_dynamic else size * int(count or 1)
        elif space == "local":
            self._addresses[name], self._local_bytes = 0, int(count)
        else:
            values = (_number(text) % 256**size for text in _NUMBER.findall(initial))
            content = b"".join(value.to_bytes(size, "little") for value in values)
            self.buffers.append(ctypes.create_string_buffer(content, max(size * int(count or 1), 32)))
            self._addresses[name] = ctypes.addressof(self.buffers[-1])

    def _read(self, body):
        """Names that inline assembly declares between braces get their scope's number."""
        scopes, location, label_scopes = ChainMap(), "", []
        for number, (brace, label, line, text) in enumerate(_STATEMENT.findall(body)):
            if brace:
                scopes = scopes.new_child({None: number}) if brace == "{" else scopes.parents
            elif label:
                scopes[label] = f"{label}/{scopes[None]}"
                self._labels[scopes[label]] = len(self.instructions)
            elif line:
                location = line
            elif text.startswith(".reg"):
                _, kind, names = text.replace(".reg.", ".reg .").split(None, 2)
                declared = {name: f"{name}/{number}" for name in re.split(r"[,\s]+", names.strip())}
                scopes.update(declared)
                self._predicates.update(declared.values() if kind == ".pred" else ())
            elif not text.startswith("."):
                self._add(text, location, scopes)
                if self.instructions[-1].opcode.startswith("bra"):
                    label_scopes.append((self.instructions[-1], text.split()[-1], scopes))
        for branch, label, scopes in label_scopes:
            branch.operands = [([], scopes[label])]

    def _add(self, text, location, scopes):
        negation, guard, opcode, rest = _INSTRUCTION.fullmatch(text).groups()
        if opcode.startswith("call"):
            raise NotImplementedError("the simulator lacks function calls")
        operands = [] if opcode.startswith("bra") else [self._operand(each, scopes) for each in _OPERAND.findall(rest)]
        fourth = str(operands[3][0][0]) if len(operands) > 3 else ""
        if opcode.startswith("cp.async.c") and (fourth in self._predicates or fourth.startswith("%p")):
            opcode += ".ignoring"
        guard = scopes.get(guard, guard) if guard else ""
        self.instructions.append(Instruction(opcode, operands, guard, bool(negation), text, location))

    def _operand(self, text, scopes):
        if text.startswith("["):
            base, _, offset = text.strip("[]").partition("+")
            return [self._value(base.strip(), scopes)], sum(_number(each.strip()) for each in offset.split("+") if each)
        return [self._value(each.strip(), scopes) for each in re.split(r"[,|]", text.strip("{}"))], 0

    def _value(self, text, scopes):
        if _NUMBER.fullmatch(text):
            return _number(text)
        if text.startswith("!"):
            self.instructions.append(Instruction("not.pred", [([text], 0), ([self._value(text[1:], scopes)], 0)]))
        elif text in scopes or text in self._addresses:
            return scopes[text] if text in scopes else self._addresses[text]
        elif not re.fullmatch(r"_|%[a-z]+\d+|%SPL?", text):
            name, offset = self._specials.get(text, (text.removeprefix("%"), 0))
            self._prologue[text] = Instruction(f"special.{name}", [([text], offset)], text=text)
        return text

    def _allocate(self):
        """A register that lives within one basic block gives its slot back, which keeps a warp's registers in cache."""
        starts = {self._first + place for place in self._labels.values()}
        uses, blocks, block = defaultdict(list), [], 0
        for place, each in enumerate(self.instructions):
            blocks.append(block := block + (place in starts))
            for name in [each.guard, *(value for values, _ in each.operands for value in values)]:
                if name and isinstance(name, str):
                    uses[name].append(place)
        slots, free, ending, count, done = {}, [], defaultdict(list), 0, 0
        for name, places in uses.items():
            while done < places[0]:
                free += ending.pop(done, [])
                done += 1
            first = self.instructions[places[0]]
            is_defined = not first.guard and first.opcode.partition(".")[0] not in _WITHOUT_RESULT
            is_defined = is_defined and name in first.operands[0][0] and places[1:2] != places[:1]
            is_local = is_defined and blocks[places[0]] == blocks[places[-1]]
            slots[name] = free.pop() if is_local and free else (count := count + 1)
            if is_local:
                ending[places[-1]].append(slots[name])
        return slots


def _number(text):
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    return struct.unpack("I", struct.pack("f", float(text)))[0] if "." in text else int(text.rstrip("U"), 0)
