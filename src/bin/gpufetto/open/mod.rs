//! `gpufetto open`: serves one file, to one origin, once.

mod first_view;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use gpufetto::internal::input::Survey;
use gpufetto::internal::os;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::cli::ViewerArgs;
use crate::say;

const MAX_REQUEST_BYTES: u64 = 16 << 10;

struct Offer {
    file: PathBuf,
    origin: String,
    /// The path of the short link. It is a secret, because other users can reach the port too.
    link: String,
    /// Where the short link leads: the UI's address, with the file's and the first view.
    destination: String,
    /// The path of the file, under the short link's.
    target: String,
}

pub fn run(file: &Path, viewer: &ViewerArgs) -> Result<()> {
    let metadata = File::open(file).and_then(|file| file.metadata());
    ensure!(
        metadata.with_context(|| format!("cannot read {}", file.display()))?.is_file(),
        "{} is not a file",
        file.display()
    );
    let (scheme, rest) = viewer
        .ui
        .split_once("://")
        .context("--ui must be a URL, such as https://ui.perfetto.dev")?;
    let origin = format!("{scheme}://{}", rest.split('/').next().unwrap_or(rest));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, viewer.port)).with_context(|| {
        format!("cannot listen on port {}; another `gpufetto open` or a trace processor may be using it", viewer.port)
    })?;
    let port = listener.local_addr()?.port();
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let link = format!("/{:016x}{:016x}", os::random(), os::random());
    let target = format!("{link}/{name}");
    let ui = viewer.ui.trim_end_matches('/');
    let destination = format!("{ui}/#!/?url=http://127.0.0.1:{port}{target}{}", view_of(file));
    show_link(&format!("http://127.0.0.1:{port}{link}"), port);
    say!(
        "if Chrome asks whether the page may reach the local network, allow it; \
         or drop {} on {ui}",
        file.display()
    );

    let offer = Arc::new(Offer { file: file.to_owned(), origin, link, destination, target });
    let (served, is_served) = mpsc::channel();
    thread::spawn(move || {
        // Browsers open connections that they never use, so each gets a thread.
        for stream in listener.incoming().flatten() {
            let offer = offer.clone();
            let served = served.clone();
            thread::spawn(move || {
                offer.answer(&stream).is_ok_and(|was_sent| was_sent && served.send(()).is_ok())
            });
        }
    });
    Ok(is_served.recv()?)
}

/// The rest of the UI's query string.
fn view_of(file: &Path) -> String {
    // The UI reads more formats than we do, and says for itself what is wrong with a file.
    let survey = Survey::of_file(file).unwrap_or_default();
    let parameters = first_view::parameters(&survey).into_iter();
    parameters
        .map(|(name, value)| format!("&{name}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC)))
        .collect()
}

fn show_link(link: &str, port: u16) {
    let browser = env::var_os("BROWSER").filter(|browser| !browser.is_empty());
    if browser.is_none() && env::var_os("SSH_CONNECTION").is_some() {
        say!(
            "on your own machine, forward the port:\n  ssh -N -L {port}:127.0.0.1:{port} {}",
            os::process::host_name()
        );
    } else {
        let mut command = Command::new(browser.unwrap_or("xdg-open".into()));
        // Without a browser, the link below is still there to copy.
        let _ = command
            .arg(link)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
    }
    say!("waiting for a browser to open\n  {link}");
}

impl Offer {
    /// Returns whether the file was sent.
    fn answer(&self, mut stream: &TcpStream) -> io::Result<bool> {
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        let lines = BufReader::new(stream.take(MAX_REQUEST_BYTES)).lines();
        let head: Vec<_> =
            lines.map_while(|line| line.ok().filter(|line| !line.is_empty())).collect();
        let mut request = head.first().map_or("", String::as_str).split(' ');
        let method = request.next();
        let target = request.next();
        let mut headers = head.iter().filter_map(|line| line.split_once(':'));
        let is_from_ui = headers.any(|(name, value)| {
            name.eq_ignore_ascii_case("origin") && value.trim() == self.origin
        });
        let allow = format!(
            "Access-Control-Allow-Origin: {}\r\nAccess-Control-Allow-Private-Network: true\r\n",
            self.origin
        );
        let mut reply = |status: &str, headers: &str, len: u64| {
            write!(
                stream,
                "HTTP/1.1 {status}\r\n{headers}Content-Length: {len}\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
            )
        };
        match method {
            Some("GET") if target == Some(&self.link) => {
                reply("302 Found", &format!("Location: {}\r\n", self.destination), 0)
                    .map(|()| false)
            }
            _ if !is_from_ui || target != Some(&self.target) => {
                reply("404 Not Found", "", 0).map(|()| false)
            }
            Some("OPTIONS") => reply("204 No Content", &allow, 0).map(|()| false),
            Some("GET") => {
                let file = File::open(&self.file)?;
                let len = file.metadata()?.len();
                reply("200 OK", &allow, len)?;
                io::copy(&mut file.take(len), &mut stream).map(|_| true)
            }
            _ => reply("405 Method Not Allowed", "", 0).map(|()| false),
        }
    }
}
