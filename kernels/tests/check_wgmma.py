"""Fails if machine code changes a register that the tensor cores may still be reading.

Usage: check_wgmma.py CUOBJDUMP OBJECT...

wgmma reads an operand in registers until it has been waited for, and the compiler does not always
keep a later load out of them. The kernel then gives wrong sums, now and then.
"""

import re
import subprocess
import sys

INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([^\s;]+)([^;]*);")
# The first operand, or the second after a predicate.
TARGET = re.compile(r"\s*(?:P\w+, )?R(\d+)\b")
OPERAND = re.compile(r"\s*R\d+, R(\d+)\b")


def written(name, operands):
    target = TARGET.match(operands)
    if not target:
        return set()
    width = 4 if ".128" in name else 2 if re.search(r"\.64|\.WIDE|^CS2R", name) else 1
    return set(range(int(target[1]), int(target[1]) + width))


def main():
    cuobjdump, *objects = sys.argv[1:]
    sass = "".join(subprocess.check_output([cuobjdump, "-sass", one], text=True) for one in objects)
    products, faults = 0, []
    for function in sass.split("Function : ")[1:]:
        in_use = set()
        for name, operands in INSTRUCTION.findall(function):
            if "GMMA" in name:
                if operand := OPERAND.match(operands):
                    in_use.update(range(int(operand[1]), int(operand[1]) + 4))
                    products += 1
            elif name.startswith("WARPGROUP.DEPBAR"):
                in_use.clear()
            elif in_use & written(name, operands):
                faults.append(f"{function.split()[0]}: {name}{operands}")
    print(
        f"{products} products take registers, and {len(faults)} writes meet them", *faults, sep="\n"
    )
    return bool(faults) or not products


if __name__ == "__main__":
    sys.exit(main())
