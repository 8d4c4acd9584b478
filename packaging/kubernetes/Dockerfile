# From the repository's root: docker build -f packaging/kubernetes/Dockerfile -t hotberth:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --features kubernetes

FROM debian:bookworm-slim
COPY --from=build /source/target/release/hotberth /usr/local/bin/hotberth
USER 65532:65532
ENTRYPOINT ["hotberth"]
