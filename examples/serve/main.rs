//! Serves a model with OpenAI's API: `cargo run --release --features server --example serve -- --model NAME_OR_PATH`.
//!
//! One thread speaks HTTP, a few prepare the requests, and the engine's thread steps the one batch that they all join.
//! `docs/server.md` is the manual.

mod access;
mod body;
mod chat;
#[path = "../common/mod.rs"]
mod common;
mod completions;
mod embeddings;
mod engine;
mod error;
mod limits;
mod options;
mod respond;
mod server;
mod settings;

use std::net::TcpListener;
use std::process::ExitCode;

use access::Access;
use axum::Router;
use axum::serve::ListenerExt;
use common::Failure;
use options::Options;
use server::Server;
use tokio::sync::oneshot;

fn main() -> ExitCode {
    common::run(|options: Options, _| run(&options).map(|()| ExitCode::SUCCESS))
}

fn run(options: &Options) -> Result<(), Failure> {
    // These two fail at once, and a model may take minutes to load.
    let access = Access::from_environment(options.host)?;
    let listener = TcpListener::bind((options.host, options.port))
        .map_err(|error| format!("cannot listen on port {} of {}: {error}", options.port, options.host))?;
    listener.set_nonblocking(true)?;

    let (server, engine_failure) = Server::load(options)?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(limits::PREPARING_THREADS)
        .build()?;
    let outcome = runtime.block_on(serve(listener, server.routes(access), engine_failure));
    runtime.shutdown_background();
    outcome
}

async fn serve(
    listener: TcpListener,
    routes: Router,
    engine_failure: oneshot::Receiver<()>,
) -> Result<(), Failure> {
    let address = listener.local_addr()?;
    // Without this, the system would hold a token back until the one before it is acknowledged.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
    let (stop, stopped) = oneshot::channel();
    let serving = axum::serve(listener, routes).with_graceful_shutdown(async { _ = stopped.await });
    let interruption = interruption()?;
    let grace = async {
        interruption.await;
        _ = stop.send(());
        tokio::time::sleep(limits::SHUTDOWN).await;
    };
    println!("listening on http://{address}");
    tokio::select! {
        outcome = serving => Ok(outcome?),
        () = grace => Ok(()),
        Ok(()) = engine_failure => Err("the engine has failed".into()),
    }
}

#[cfg(unix)]
fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}
