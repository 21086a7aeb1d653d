"""Where a template begins. The master passes its own version and the channel's descriptor."""

import sys

from fpm import __version__

if sys.argv[1] != __version__:
    sys.exit(f"{sys.executable} has fpm {__version__}, but the master runs fpm {sys.argv[1]}")

from fpm.worker.template import main

main(int(sys.argv[2]))
