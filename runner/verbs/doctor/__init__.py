"""Check the installation and the device. Attach the output to a bug report."""

import argparse
from itertools import chain

from runner.config.composer import Composer
from runner.devices.detect import CLASS_NAMES
from runner.errors import require_range
from runner.verbs.doctor import ascend, software
from runner.verbs.doctor.examination import examine


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m runner doctor", description=__doc__)
    parser.add_argument("--device", choices=["auto", *CLASS_NAMES], default="auto", help="default: auto")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder with presets of your own in DIR/soc/")
    parser.add_argument("--quick", action="store_true", help="leave out the self-test")
    parser.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="for one check; default: 180")
    options = parser.parse_args(argv)
    require_range("--timeout", options.timeout, 0.001, 86_400)
    presets = Composer(options.config_dir).presets
    sections = {
        "Software": chain(
            software.packages(), software.compiler(), ascend.installation(options.device), software.variables()
        ),
        "Device": examine(options.device, presets, self_test=not options.quick, patience=options.timeout),
    }
    failed = []
    for title, diagnoses in sections.items():
        print(title)
        for diagnosis in diagnoses:
            print(diagnosis, flush=True)
            if diagnosis.status == "FAIL":
                failed.append(diagnosis.subject)
    print(f"Failed: {', '.join(failed)}." if failed else "No check failed.")
    return 1 if failed else 0
