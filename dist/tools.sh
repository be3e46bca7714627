# What the scripts here share: their folders, and the tools that they install there.

# The oldest glibc that the wheels and archives run on.
glibc=2.28
out=$(realpath -m "${CARGO_TARGET_DIR:-target}")/dist
tools=$(realpath -m "$out/tools")

if [[ $tools == *[[:space:]]* ]]; then
    echo "the compilers cannot lie in a path with a space; set CARGO_TARGET_DIR to another" >&2
    exit 1
fi
python3 -c 'import sys; sys.exit("python3 must be 3.9 or later" if sys.version_info < (3, 9) else 0)'

# A C compiler whose headers and libraries are that glibc's.
install_compiler() {
    local platform=linux-${1/x86_64/64}
    tests/support/install-conda.sh "$tools/$1" "gcc_impl_$platform=14.3" "sysroot_$platform=$glibc" >&2
    # It would have all that it links look for libraries in its own folder.
    sed -i "s|-rpath $tools/$1/lib||" "$tools/$1"/lib/gcc/*/*/specs
}

python_tools=(maturin==1.16.0 wheel==0.45.1 pyelftools==0.32)
if [[ $(cat "$tools/python/installed" 2>/dev/null) != "${python_tools[*]}" ]]; then
    python3 -m pip install --quiet --upgrade --target "$tools/python" "${python_tools[@]}" >&2
    echo "${python_tools[*]}" >"$tools/python/installed"
fi

with_tools() {
    PYTHONPATH=$tools/python python3 "$@"
}
