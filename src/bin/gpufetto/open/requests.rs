//! Receives HTTP requests on one thread.
//!
//! Browsers open connections that they never use, and other users can open any number of them. So
//! the server never waits for one connection, and gives none a thread. That rules out the usual
//! small HTTP servers, and leaves only the parsing to a crate.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::net::{TcpListener, TcpStream};

use rustix::event::{PollFd, PollFlags, poll};

/// A connection is closed if the head of its request, which ends with the headers, is longer.
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 128;
/// When this many connections are open, a new one closes the oldest.
const MAX_CONNECTIONS: usize = 256;

/// A listening socket, with the connections that have not yet sent a whole request.
pub struct HttpListener {
    listener: TcpListener,
    /// The oldest connection comes first.
    pending: VecDeque<PendingRequest>,
}

/// A connection, with the bytes that it has sent so far.
struct PendingRequest {
    stream: TcpStream,
    received: Vec<u8>,
}

/// The parts of a request that decide its answer, and the connection to answer on.
pub struct HttpRequest {
    pub stream: TcpStream,
    pub method: String,
    pub path: String,
    /// The value of the `Origin` header, which names the web page that makes the request.
    pub origin: Option<Vec<u8>>,
}

impl HttpListener {
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, pending: VecDeque::new() })
    }

    /// Waits until some connection has sent the whole head of a request. A connection that sends
    /// anything else is closed.
    pub fn receive(&mut self) -> io::Result<HttpRequest> {
        loop {
            let Some(PendingRequest { mut stream, mut received }) = self.wait_for_input()? else {
                self.accept()?;
                continue;
            };
            let mut buffer = [0; 4096];
            let Ok(length @ 1..) = stream.read(&mut buffer) else { continue };
            received.extend(&buffer[..length]);

            let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            let mut head = httparse::Request::new(&mut headers);
            match head.parse(&received) {
                Ok(httparse::Status::Complete(_)) => return Ok(HttpRequest::new(stream, &head)),
                Ok(httparse::Status::Partial) if received.len() < MAX_HEAD_BYTES => {
                    self.pending.push_back(PendingRequest { stream, received });
                }
                Ok(httparse::Status::Partial) | Err(_) => {}
            }
        }
    }

    /// Waits for input on any socket. Removes and returns a connection that can be read, or
    /// returns `None` if a new connection is waiting to be accepted.
    fn wait_for_input(&mut self) -> io::Result<Option<PendingRequest>> {
        let streams = self.pending.iter().map(|request| &request.stream);
        let mut sockets = Vec::from_iter(streams.map(|stream| PollFd::new(stream, PollFlags::IN)));
        sockets.push(PollFd::new(&self.listener, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut sockets, None))?;
        let ready = sockets.iter().position(|socket| !socket.revents().is_empty());
        Ok(ready.and_then(|index| self.pending.remove(index)))
    }

    fn accept(&mut self) -> io::Result<()> {
        use io::ErrorKind::{ConnectionAborted, WouldBlock};
        if self.pending.len() == MAX_CONNECTIONS {
            self.pending.pop_front();
        }
        match self.listener.accept() {
            Ok((stream, _)) => {
                self.pending.push_back(PendingRequest { stream, received: Vec::new() });
            }
            Err(error) if matches!(error.kind(), ConnectionAborted | WouldBlock) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl HttpRequest {
    fn new(stream: TcpStream, head: &httparse::Request) -> Self {
        let origin = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("origin"));
        Self {
            stream,
            method: head.method.unwrap_or_default().to_owned(),
            path: head.path.unwrap_or_default().to_owned(),
            origin: origin.map(|header| header.value.to_vec()),
        }
    }
}
