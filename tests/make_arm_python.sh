#!/bin/sh
# Makes FOLDER/python: an aarch64 Python with the kernel tests' packages, which runs under QEMU. QEMU_CPU picks the CPU.
# It needs Debian with qemu-user-static, and changes nothing outside the folder.
set -eu
command -v qemu-aarch64-static >/dev/null || { echo "install qemu-user-static first" >&2; exit 1; }
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
folder=$(cd "$1" && pwd)

: >"$folder/apt/status"
apt_for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
}
apt_for_arm update
apt_for_arm install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$folder"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$folder/root"
done

# ONNX Runtime crashes on an x86 description. QEMU looks for every file under the root first.
mkdir -p "$folder/root/proc"
for cpu in $(seq 0 $(($(nproc --all) - 1))); do
    printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$cpu"
    printf 'CPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n'
done >"$folder/root/proc/cpuinfo"

cat >"$folder/python" <<EOF
#!/bin/sh
# Child processes come through here too, since this script is their sys.executable.
export PYTHONHOME="$folder/root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/packages"
exec qemu-aarch64-static -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3" "\$@"
EOF
chmod +x "$folder/python"

version=$("$folder/python" -c 'import sys; print(*sys.version_info[:2], sep=".")')
platforms=$(seq -f '--platform=manylinux_2_%g_aarch64' 17 36)
"$folder/python" - >"$folder/requirements.txt" <<'EOF'
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*(line for line in tomllib.load(file)["project"]["dependencies"] if "x86_64" not in line), sep="\n")
EOF
"${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --upgrade --target "$folder/packages" \
    --only-binary :all: --python-version "$version" --platform manylinux2014_aarch64 $platforms \
    --requirement "$folder/requirements.txt" hypothesis onnxruntime pytest
# Only for its entry points: PYTHONPATH leads to the sources.
"${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --upgrade --target "$folder/packages" --no-deps .
rm -r "$folder/packages/graphweld"
