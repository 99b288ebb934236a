#!/usr/bin/env bash
# Puts conda-forge's MPI in FOLDER/mpi, and a Horovod that is built with it in FOLDER/venv:
#
#   provide.sh VENV FOLDER PACKAGE [OPTION OF install-horovod...]
#
# The new environment takes all else from VENV, which it leaves unchanged.
set -euo pipefail

base=$(cd "${1:?usage: provide.sh VENV FOLDER PACKAGE}" && pwd)
mkdir -p "$2"
folder=$(cd "$2" && pwd)

if [[ ! -x $folder/mpi/bin/mpiexec ]]; then
    if ! command -v micromamba >/dev/null; then
        echo "error: micromamba is missing. Install it, as it fetches the MPIs." >&2
        exit 1
    fi
    micromamba create --yes --quiet --prefix "$folder/mpi" --override-channels -c conda-forge "$3"
fi

python=$folder/venv/bin/python
"$base/bin/python" -m venv --without-pip "$folder/venv"
"$python" - "$base" <<'END'
import pathlib, sys, sysconfig
own = pathlib.Path(sysconfig.get_path("purelib"))
shared = str(sys.argv[1] / own.relative_to(sys.prefix))
(own / "base.pth").write_text(f"import site; site.addsitedir({shared!a})\n")
END
# pip has written VENV's interpreter into that script.
cat >"$folder/venv/bin/hvd-sparse" <<'END'
#!/bin/sh
exec "$(dirname "$0")/python" -m hvd_sparse "$@"
END
chmod +x "$folder/venv/bin/hvd-sparse"

PATH=$folder/mpi/bin:$PATH "$folder/venv/bin/hvd-sparse" install-horovod "${@:4}"
