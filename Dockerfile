# The builder needs Rust 1.95, gcc, g++, make and perl. The runtime needs glibc, libgcc and CA certificates.
ARG BUILDER=rust:1.95-bookworm
ARG RUNTIME=gcr.io/distroless/cc-debian12

# librdkafka and OpenSSL take minutes, so dependencies get a layer that only the manifest invalidates.
FROM ${BUILDER} AS dependencies
WORKDIR /build
COPY Cargo.toml Cargo.lock ./
RUN mkdir src && echo 'fn main() {}' >src/main.rs && touch src/lib.rs \
    && mkdir -p benches/gateway && cp src/main.rs benches/gateway/ \
    && cargo build --release --locked --features vendored-openssl && rm -r src

FROM dependencies AS build
COPY src src
RUN touch src/main.rs src/lib.rs && cargo build --release --locked --features vendored-openssl && strip target/release/keyway

FROM ${RUNTIME}
COPY --from=build /build/target/release/keyway /usr/local/bin/keyway
COPY LICENSE /usr/share/doc/keyway/
USER 65532:65532
EXPOSE 8080 8081 8082
ENTRYPOINT ["/usr/local/bin/keyway"]
CMD ["serve", "--config", "/etc/keyway/keyway.yaml"]
