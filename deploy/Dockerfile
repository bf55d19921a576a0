# Build from the repository's root: docker build -f deploy/Dockerfile -t callward .
FROM rust:1.100-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked && cp target/release/callward /callward

# This image has the C library and CA roots, but no shell or package manager.
FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /callward /usr/local/bin/callward
# The user is numeric, so that Kubernetes can verify that it is not root.
USER 65532:65532
EXPOSE 8443 9464
ENTRYPOINT ["/usr/local/bin/callward"]
CMD ["serve", "-c", "/etc/callward/callward.yaml"]
