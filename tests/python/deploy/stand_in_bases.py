"""Makes base images from Debian's packages, so that the Dockerfile builds without a registry."""

import json
import os
import pathlib
import resource
import shutil

from deploy.programs import output
from serving import ROOT

BUILD = "localhost/stand-in-build"
RUNTIME = "localhost/stand-in-runtime"
CERTIFICATES = "etc/ssl/certs/ca-certificates.crt"


class Buildah:
    """buildah, with all of its state in one folder."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        self.policy = f"--signature-policy={folder}/policy.json"
        helpers = json.dumps([str(ROOT / ".tools/debian/bin")])
        # It would raise these limits, which root may not do in a container.
        files, processes = map(resource.getrlimit, (resource.RLIMIT_NOFILE, resource.RLIMIT_NPROC))
        limits = json.dumps(["nofile={}:{}".format(*files), "nproc={}:{}".format(*processes)])
        (folder / "containers.conf").write_text(
            f"[engine]\nhelper_binaries_dir = {helpers}\n[containers]\ndefault_ulimits = {limits}\n"
        )
        self.environment = os.environ | {
            "BUILDAH_ISOLATION": "chroot",
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "TMPDIR": str(folder),
        }
        # Its folder stays off PATH, since it has its own jq and bzip2.
        self.command = [ROOT / ".tools/image/bin/buildah", "--storage-driver=overlay"]
        self.command += ["--storage-opt=overlay.skip_mount_home=true"]
        self.command += [f"--root={folder}/images", f"--runroot={folder}/run"]

    def __call__(self, *arguments, timeout=600):
        return output(*self.command, *arguments, env=self.environment, timeout=timeout).strip()

    def import_tree(self, tree, image):
        container = self("from", self.policy, "scratch")
        self("copy", container, tree, "/")
        self("commit", self.policy, "--rm", "--format=docker", container, image)


def debian_with_rust(tree):
    """Like the Rust image: Debian 12, a C compiler, make, and this machine's Rust and roots."""
    packages = "--include=gcc,libc6-dev,make"
    output("debootstrap", "--variant=minbase", packages, "bookworm", tree, timeout=1800)
    shutil.rmtree(tree / "var/cache/apt")
    rust = pathlib.Path(output("rustc", "--print=sysroot", cwd=ROOT).strip())
    shutil.copytree(rust / "lib", tree / "usr/local/lib", symlinks=True, dirs_exist_ok=True)
    for program in "cargo", "rustc":
        shutil.copy(rust / "bin" / program, tree / "usr/local/bin")
    (tree / CERTIFICATES).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(f"/{CERTIFICATES}", tree / CERTIFICATES)


def bare_libraries(debian, tree):
    """Like a distroless image: glibc and libgcc, with no shell and nowhere to write."""
    for line in output("dpkg-query", f"--root={debian}", "-L", "libc6", "libgcc-s1").splitlines():
        source, copy = debian / line.lstrip("/"), tree / line.lstrip("/")
        if ".so" in source.name and (source.is_symlink() or source.is_file()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy, follow_symlinks=False)


def make(buildah):
    """Puts BUILD and RUNTIME in buildah's store."""
    debian, bare = buildah.folder / "debian", buildah.folder / "bare"
    debian_with_rust(debian)
    bare_libraries(debian, bare)
    buildah.import_tree(debian, BUILD)
    buildah.import_tree(bare, RUNTIME)
