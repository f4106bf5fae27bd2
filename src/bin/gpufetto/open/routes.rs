//! Answers HTTP requests, and so decides who gets the trace.
//!
//! Every user of the machine can reach the port, and so can every page in the browser. The file is
//! therefore at a secret path, and only the UI's origin may read it. Two short links redirect to
//! the UI with that path:
//!
//! - The secret link is printed on the terminal, and works for whoever has it.
//! - The browser's link goes on a command line, which all users can read. It works only for a
//!   connection that our own user made. It is random too, so that no web page can ask for it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use gpufetto::command_line::reading::ServedTrace;

use super::peer;
use super::requests::HttpRequest;

const NOT_OUR_USER: &str = "gpufetto cannot tell that this browser is yours. \
                            Paste the link that it printed on the terminal.\n";

/// The three paths that the server answers, and what it answers them with.
pub struct Routes {
    pub trace: ServedTrace,
    pub ui_origin: String,
    pub secret_link_path: String,
    pub browser_link_path: String,
    /// Both links redirect to this URL. It is the UI's address, with the file's address and the
    /// first view as parameters.
    pub destination: String,
    /// The path at which the file is served. It starts with `secret_link_path`.
    pub file_path: String,
}

impl Routes {
    /// Answers `request`, and returns whether that sent the file.
    pub fn answer(&self, request: &HttpRequest) -> io::Result<bool> {
        let mut stream = &request.stream;
        let (method, path) = (request.method.as_str(), request.path.as_str());
        let is_from_ui = request.origin.as_deref() == Some(self.ui_origin.as_bytes());
        let redirect = format!("Location: {}\r\n", self.destination);
        let allow = format!(
            "Access-Control-Allow-Origin: {}\r\nAccess-Control-Allow-Private-Network: true\r\n",
            self.ui_origin
        );
        match method {
            "GET" if path == self.secret_link_path => send_head(stream, "302 Found", &redirect, 0)?,
            "GET" if path == self.browser_link_path => {
                if peer::uid(stream) == Some(rustix::process::geteuid().as_raw()) {
                    send_head(stream, "302 Found", &redirect, 0)?;
                } else {
                    let length = NOT_OUR_USER.len() as u64;
                    send_head(stream, "403 Forbidden", "Content-Type: text/plain\r\n", length)?;
                    stream.write_all(NOT_OUR_USER.as_bytes())?;
                }
            }
            _ if path != self.file_path || !is_from_ui => {
                send_head(stream, "404 Not Found", "", 0)?;
            }
            "OPTIONS" => send_head(stream, "204 No Content", &allow, 0)?,
            "GET" => {
                let ServedTrace { head, file } = &self.trace;
                let file = file.as_ref().map(File::open).transpose()?;
                let length = file.as_ref().map_or(Ok(0), |it| it.metadata().map(|it| it.len()))?;
                send_head(stream, "200 OK", &allow, head.len() as u64 + length)?;
                stream.write_all(head)?;
                if let Some(file) = file {
                    io::copy(&mut file.take(length), &mut stream)?;
                }
                return Ok(true);
            }
            _ => send_head(stream, "405 Method Not Allowed", "", 0)?,
        }
        Ok(false)
    }
}

fn send_head(mut stream: &TcpStream, status: &str, headers: &str, length: u64) -> io::Result<()> {
    write!(
        stream,
        "HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
}
