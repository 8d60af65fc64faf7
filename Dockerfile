# Targets: cpu (the default), cuda, and check, which starts the cpu image's server and calls it.
# docs/serving.md says how to run them. A new volume takes its owner from the image's folder,
# which is why /var/lib/tenside is copied in empty.

# Neither runtime base may have an older glibc than the build base.
ARG BUILD_BASE=docker.io/library/rust:1.95-bookworm
ARG CPU_BASE=gcr.io/distroless/cc-debian12
ARG CUDA_BASE=docker.io/nvidia/cuda:12.8.1-runtime-ubuntu24.04

FROM ${BUILD_BASE} AS build
WORKDIR /src
COPY . .
# Cargo judges by file times, which say nothing across checkouts: the cache keeps only dependencies.
# The root library, which has no kernel, is built for size, to keep the CPU image under 60 MB. That
# makes the smallest calls from 2% to 12% slower. The last step's level holds for the
# link-time optimisation of the kernels, so it is set back to 3. Packed relocations need glibc 2.36
# in the runtime base. Folding identical functions needs LLD, which Rust has on x86-64 only.
RUN --mount=type=cache,id=tenside-build,target=/cache,sharing=locked \
    export CARGO_HOME=/cache/home CARGO_TARGET_DIR=/cache/target \
    && cargo clean --locked --release --workspace \
    && fold=$([ "$(uname -m)" != x86_64 ] || echo ,--icf=all) \
    && cargo rustc --locked --release --bin tenside --config 'profile.release.package.tenside.opt-level="s"' \
        -- -C opt-level=3 -C lto=fat -C strip=symbols -C link-arg=-Wl,-z,pack-relative-relocs$fold \
    && install -D /cache/target/release/tenside /out/bin/tenside \
    && install -D -m 644 -t /out/share/doc/tenside LICENSE-APACHE LICENSE-MIT \
    && install -d /state/tenside

# The base brings NVRTC and cuBLASLt, and the container runtime brings the driver.
FROM ${CUDA_BASE} AS cuda
COPY --from=build /out/ /usr/local/
COPY --from=build --chown=65532:65532 /state/ /var/lib/
USER 65532:65532
ENV TENSIDE_LISTEN=0.0.0.0:50051 TENSIDE_MONITOR_LISTEN=0.0.0.0:9464 TENSIDE_DEVICE=cuda:0
ENV TENSIDE_STORE=/var/lib/tenside
VOLUME /var/lib/tenside
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["/usr/local/bin/tenside", "health", "--server", "127.0.0.1:9464"]
ENTRYPOINT ["/usr/local/bin/tenside"]
CMD ["serve"]

FROM ${CPU_BASE} AS cpu
COPY --from=build /out/ /usr/local/
COPY --from=build --chown=65532:65532 /state/ /var/lib/
USER 65532:65532
ENV TENSIDE_LISTEN=0.0.0.0:50051 TENSIDE_MONITOR_LISTEN=0.0.0.0:9464
ENV TENSIDE_STORE=/var/lib/tenside
VOLUME /var/lib/tenside
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m \
    CMD ["/usr/local/bin/tenside", "health", "--server", "127.0.0.1:9464"]
ENTRYPOINT ["/usr/local/bin/tenside"]
CMD ["serve"]

# The image has no shell, so this stage borrows one.
FROM cpu AS check
COPY --from=build /bin/dash /bin/timeout /check/
COPY deploy/image/check /check/
RUN ["/check/timeout", "60", "/check/dash", "/check/check"]

FROM cpu
