//! Reads protobuf fields straight from a buffer, with no message built first.

/// What is wrong with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage(pub &'static str);

/// The result of decoding a part of a packet.
pub type Decoded<T = ()> = Result<T, Damage>;

const CUT_FIELD: Damage = Damage("a field runs past the end of its message");

impl From<prost::DecodeError> for Damage {
    fn from(_: prost::DecodeError) -> Self {
        Self("a message does not follow Perfetto's schema")
    }
}

/// One field of a message. Of `value` and `bytes`, the one that its type does not use is zero or
/// empty.
#[derive(Clone, Copy)]
pub struct WireField<'a> {
    pub number: u32,
    pub value: u64,
    pub bytes: &'a [u8],
}

/// Reads the fields of one message in turn. It holds the bytes that are left.
pub struct FieldReader<'a>(pub &'a [u8]);

impl<'a> FieldReader<'a> {
    #[inline(always)]
    pub fn field(&mut self) -> Decoded<Option<WireField<'a>>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let mut field = WireField { number: (key >> 3) as u32, value: 0, bytes: &[] };
        match key & 7 {
            0 => field.value = self.varint()?,
            1 => field.value = u64::from_le_bytes(self.fixed()?),
            2 => {
                let len = usize::try_from(self.varint()?).map_err(|_| CUT_FIELD)?;
                field.bytes = self.0.split_off(..len).ok_or(CUT_FIELD)?;
            }
            5 => field.value = u32::from_le_bytes(self.fixed()?).into(),
            _ => return Err(Damage("a field has an unknown type")),
        }
        Ok(Some(field))
    }

    #[inline(always)]
    pub fn varint(&mut self) -> Decoded<u64> {
        let mut value = 0;
        for (index, &byte) in self.0.iter().enumerate().take(10) {
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(CUT_FIELD)
    }

    #[inline]
    fn fixed<const N: usize>(&mut self) -> Decoded<[u8; N]> {
        let (bytes, rest) = self.0.split_first_chunk().ok_or(CUT_FIELD)?;
        self.0 = rest;
        Ok(*bytes)
    }
}

/// Returns the last field in `message` that has each of `numbers`. An absent field is zero or
/// empty.
#[inline]
pub fn pick<const N: usize>(message: &[u8], numbers: [u32; N]) -> Decoded<[WireField<'_>; N]> {
    let mut picked = [WireField { number: 0, value: 0, bytes: &[] }; N];
    let mut unread = FieldReader(message);
    while let Some(field) = unread.field()? {
        if let Some(index) = numbers.iter().position(|&number| number == field.number) {
            picked[index] = field;
        }
    }
    Ok(picked)
}

/// Returns whether `message` consists of whole fields.
pub fn is_well_formed(message: &[u8]) -> bool {
    pick(message, []).is_ok()
}

/// Calls `visit` with each field of `message` that has this number.
#[inline]
pub fn each<'a>(
    message: &'a [u8],
    number: u32,
    mut visit: impl FnMut(WireField<'a>) -> Decoded,
) -> Decoded {
    let mut unread = FieldReader(message);
    while let Some(field) = unread.field()? {
        if field.number == number {
            visit(field)?;
        }
    }
    Ok(())
}

impl WireField<'_> {
    pub fn is_present(&self) -> bool {
        self.number != 0
    }
}
