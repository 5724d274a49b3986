# The shim against the headers of the releases of torch_npu that step 71 does not run. Nothing is linked.
source "$(dirname "$0")/../lib.sh"

apt_install g++ unzip
torch_env 2.13
tools=$TOOLS/torch-2.13/bin package=$ROOT/ffi-shell/python/src/couloir
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# headers PACKAGE VERSION PIP_OPTION...: keeps a wheel's headers, once, in $TOOLS/headers/PACKAGE-VERSION.
headers() {
    local name=$1 version=$2 kept=$TOOLS/headers/$1-$2
    shift 2
    [ -d "$kept" ] && return
    "$tools/pip" download -q --no-deps --only-binary :all: -d "$scratch" "$@" "$name==$version"
    mkdir -p "$TOOLS/headers"
    unzip -qo "$scratch"/*.whl "$name/include/*" -d "$kept.part"
    mv "$kept.part/$name/include" "$kept"
    rm -r "$kept.part" "$scratch"/*.whl
}

for release in 2.7.1 2.7.1.post11 2.8.0.post2 2.9.0.post9 2.10.0.post7 2.11.0.post3 2.12.0.post3 2.14.0; do
    headers torch_npu "$release"
    # That wheel has the same C++ interface as Linux's, without the CUDA libraries that make up most of a download.
    headers torch "${release%.post*}" --platform macosx_14_0_arm64
    includes=("$TOOLS/headers/torch_npu-$release" "$TOOLS/headers/torch-${release%.post*}")

    defines=$("$tools/python" - "$package" "${includes[@]}" <<'PYTHON'
import pathlib, runpy, sys
package, *includes = map(pathlib.Path, sys.argv[1:])
macros, differences = runpy.run_path(package / "_npu_class.py")["compare"](package / "shims", includes)
print(*(f"-D{macro}" for macro in macros))
sys.exit("\n".join([includes[0].name, *differences]) if differences else 0)
PYTHON
    )
    includes+=("${includes[1]}/torch/csrc/api/include" "${includes[0]}"/third_party/*/inc)
    # shellcheck disable=SC2086
    g++ -std=c++20 -fsyntax-only $defines -Iffi-shell/include "${includes[@]/#/-isystem}" "$package/shims/torch_npu.cpp"
    if [[ $release != 2.7.1.post* ]]; then
        g++ -std=c++20 -fsyntax-only -Iffi-shell/include "${includes[@]/#/-isystem}" "$package/shims/torch_operators.cpp"
    fi
    echo "torch_npu $release: the class is known, and the shims compile"
done
