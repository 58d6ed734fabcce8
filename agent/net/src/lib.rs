//! What every client of a server needs: a runtime, TLS, HTTP, and bounded reading of answers.

pub mod http;
pub mod json_list;

pub fn crypto() -> rustls::crypto::CryptoProvider {
    #[expect(
        deprecated,
        reason = "the Kubernetes client links ring already, and aws-lc would be a second"
    )]
    rustls::crypto::ring::default_provider()
}

/// Each thread that waits on sockets or other programs has one of its own.
pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
