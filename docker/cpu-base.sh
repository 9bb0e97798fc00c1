#!/bin/sh
# Usage: cpu-base.sh NAME. Builds a Debian image that stands in for both of NVIDIA's, on a machine that cannot pull them.
# In it, pip takes torch's CPU build from TORCH_WHEELS, a URL or a folder. Needs root and debootstrap.
set -eu
context=$(mktemp -d)
trap 'rm -rf --one-file-system "$context"' EXIT
root=$context/root
debootstrap --variant=minbase bookworm "$root"
rm "$root"/var/cache/apt/archives/*.deb

# pip trusts the certificates that this machine trusts, so that it works behind a proxy.
cp /etc/ssl/certs/ca-certificates.crt "$root/etc/pip.crt"
torch=${TORCH_WHEELS:-https://download.pytorch.org/whl/cpu/torch/}
if [ -d "$torch" ]; then
    cp -r "$torch" "$root/wheels"
    torch=/wheels
fi
printf '[global]\ncert = /etc/pip.crt\nfind-links = %s\n' "$torch" > "$root/etc/pip.conf"

tar -C "$root" -cf "$context/root.tar" .
rm -rf --one-file-system "$root"
# There is no nvcc, so causal-conv1d installs without its kernels.
printf 'FROM scratch\nADD root.tar /\nENV PATH=/usr/sbin:/usr/bin CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE\n' > "$context/Dockerfile"
${DOCKER:-docker} build --tag "$1" "$context"
