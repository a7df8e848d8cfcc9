"""The schemas of the ops that we call, as recorded from torch_npu's wheels.

`python -m tests.backends.ascend.simulator.schemas WHEEL...` checks the record against wheels; `--write` updates it.
"""

import argparse
import json
import re
import sys
import zipfile
from pathlib import Path

RECORD = Path(__file__).with_name("schemas.json")
RELEASES: dict[str, list[str]] = json.loads(RECORD.read_text())
_SCHEMA = re.compile(
    rb"npu_(?:(?:kv_quant_)?sparse_flash_attention|(?:quant_)?lightning_indexer|attention_update|scatter_nd_update_)"
    rb"\([ -~]*\) -> [ -~]*(?=\0)"
)


def read_wheel(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read("torch_npu/lib/libtorch_npu.so")
    return sorted({schema.decode() for schema in _SCHEMA.findall(library)})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    found = {wheel.name.split("-")[1]: read_wheel(wheel) for wheel in options.wheels}
    if options.write:
        RECORD.write_text(json.dumps(RELEASES | found, indent=1) + "\n")
        return 0
    stale = [release for release, schemas in found.items() if RELEASES.get(release) != schemas]
    print(f"{RECORD.name} differs from torch_npu {', '.join(stale)}" if stale else f"schemas match: {', '.join(found)}")
    return bool(stale)


if __name__ == "__main__":
    sys.exit(main())
