"""Record the built-in methods and backbones as released, so that runs know them by their revisions again."""

import argparse
import json

from ucl_dist.experiments import built_in_code

if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for file in built_in_code.edits(built_in_code.TEXTS):
        print(f"Recorded {file}")
    digests = {file: built_in_code.code_digest(file) for file in sorted(built_in_code.TEXTS)}
    built_in_code.RECORD.write_text(json.dumps(digests, indent=2) + "\n")
