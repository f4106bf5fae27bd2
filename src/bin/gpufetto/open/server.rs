//! Starts a browser, and serves one trace on a loopback port to the UI alone.

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use gpufetto::command_line::os;
use gpufetto::command_line::reading::ServedTrace;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::requests::HttpListener;
use super::routes::Routes;
use crate::cli::ViewerArgs;
use crate::say;

/// Returns once the UI has fetched `trace`. The UI calls it by the last part of `title`, and gets
/// `parameters` in its address.
pub fn serve(
    trace: ServedTrace,
    title: &Path,
    parameters: &[(&str, String)],
    viewer: &ViewerArgs,
) -> Result<()> {
    let (scheme, rest) = viewer
        .ui
        .split_once("://")
        .context("--ui must be a URL, such as https://ui.perfetto.dev")?;
    let ui_origin = format!("{scheme}://{}", rest.split('/').next().unwrap_or(rest));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, viewer.port)).with_context(|| {
        format!(
            "cannot listen on port {}; another `gpufetto open` or a trace processor may be using it",
            viewer.port
        )
    })?;
    let port = listener.local_addr()?.port();
    let name = title.file_name().unwrap_or_default().to_string_lossy();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let secret_link_path = random_path()?;
    let file_path = format!("{secret_link_path}/{name}");
    let ui = viewer.ui.trim_end_matches('/');
    let server = format!("http://127.0.0.1:{port}");
    let encode = |(name, value): &(_, String)| {
        format!("&{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
    };
    let query = String::from_iter(parameters.iter().map(encode));
    let routes = Routes {
        trace,
        ui_origin,
        secret_link_path,
        browser_link_path: random_path()?,
        destination: format!("{ui}/#!/?url={server}{file_path}{query}"),
        file_path,
    };
    start_browser(&format!("{server}{}", routes.browser_link_path), port);
    say!("waiting for a browser to open\n  {server}{}", routes.secret_link_path);
    say!(
        "if Chrome asks whether the page may reach the local network, allow it; \
         or drop what `gpufetto convert --annotate` writes on {ui}"
    );

    let mut requests = HttpListener::new(listener)?;
    loop {
        let request = requests.receive().context("cannot serve the trace")?;
        // An error does not end the server, since a browser whose download failed may try again.
        if let Ok(true) = routes.answer(&request) {
            return Ok(());
        }
    }
}

/// Returns a path for a URL that nobody can guess.
fn random_path() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).context("cannot make a secret link")?;
    Ok(format!("/{:032x}", u128::from_ne_bytes(bytes)))
}

/// Opens `link` in `$BROWSER` or the default browser. Over ssh, it prints how to forward the port
/// instead. Every user of the machine can read `link` on the browser's command line.
fn start_browser(link: &str, port: u16) {
    let browser = env::var_os("BROWSER").filter(|browser| !browser.is_empty());
    if browser.is_none() && env::var_os("SSH_CONNECTION").is_some() {
        say!(
            "on your own machine, forward the port:\n  ssh -N -L {port}:127.0.0.1:{port} {}",
            os::host_name()
        );
    } else {
        // If no browser starts, the user can still copy the printed link.
        let _ = match browser {
            Some(browser) => ::open::with_detached(link, browser.to_string_lossy()),
            None => ::open::that_detached(link),
        };
    }
}
