//! Tells what a file is by its content, whatever its name says.

use std::io::{self, BufReader, Cursor, Read};

use anyhow::{Result, bail};
use flate2::bufread::MultiGzDecoder;

pub type Bytes<'a> = Box<dyn Read + Send + 'a>;

pub enum Format<'a> {
    Json(Bytes<'a>),
    Packets(Bytes<'a>),
}

pub fn detect(mut input: Bytes<'_>) -> Result<Format<'_>> {
    const MAX_LAYERS: usize = 4;
    for _ in 0..MAX_LAYERS {
        let mut head = Vec::new();
        match input.by_ref().take(4).read_to_end(&mut head) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error.into()),
            _ => {}
        }
        let rest = |skip: usize, input| Cursor::new(head[skip..].to_vec()).chain(input);
        input = match head[..] {
            [] => bail!("it is empty"),
            [0x1f, 0x8b, ..] => {
                Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, rest(0, input))))
            }
            [0xef, 0xbb, 0xbf, ..] => Box::new(rest(3, input)),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0] | [0, _, 0, _] => {
                bail!("it is UTF-16; save it as UTF-8, as with `iconv -f UTF-16 -t UTF-8`");
            }
            [b'P', b'K', 3, 4]
            | [0x28, 0xb5, 0x2f, 0xfd]
            | [0xfd, b'7', b'z', b'X']
            | [b'B', b'Z', b'h', _] => {
                bail!("it is compressed with something other than gzip; unpack it first");
            }
            // JSON can start with a line feed too, but no JSON goes on as a packet does.
            [b'\n', length, field, ..]
                if !b"{[ \t\r\n".contains(&length) || (field == b'2' && length != b'[') =>
            {
                return Ok(Format::Packets(Box::new(rest(0, input))));
            }
            _ => return Ok(Format::Json(Box::new(rest(0, input)))),
        };
    }
    bail!("it is compressed too many times over")
}
