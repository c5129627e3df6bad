"""Print a digest of the arguments and, for those that are paths, of the size and mtime of every file under them."""

import hashlib
import os
import sys

digest = hashlib.sha256(repr(sys.argv[1:]).encode())
for root in filter(os.path.exists, sys.argv[1:]):
    files = [os.path.join(directory, name) for directory, _, names in os.walk(root, followlinks=True) for name in names]
    for path in sorted(filter(os.path.isfile, [root, *files])):
        digest.update(repr((path, os.path.getsize(path), os.path.getmtime(path))).encode())
print(digest.hexdigest()[:12])
