//! Reads protobuf fields straight from a buffer, with no message built first.

/// What is wrong with a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage(pub &'static str);

pub type Decoded<T = ()> = Result<T, Damage>;

const CUT_FIELD: Damage = Damage("a field runs past the end of its message");

impl From<prost::DecodeError> for Damage {
    fn from(_: prost::DecodeError) -> Self {
        Self("a message does not follow Perfetto's schema")
    }
}

/// Of `value` and `bytes`, the one that the field's type does not use is zero or empty.
#[derive(Clone, Copy)]
pub struct Field<'a> {
    pub number: u32,
    pub value: u64,
    pub bytes: &'a [u8],
}

/// What is left to read of one message.
pub struct Unread<'a>(pub &'a [u8]);

impl<'a> Unread<'a> {
    #[inline(always)]
    pub fn field(&mut self) -> Decoded<Option<Field<'a>>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let key = self.varint()?;
        let mut field = Field { number: (key >> 3) as u32, value: 0, bytes: &[] };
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

/// The last of each of `numbers` in `message`. One that is absent is zero or empty.
#[inline]
pub fn pick<const N: usize>(message: &[u8], numbers: [u32; N]) -> Decoded<[Field<'_>; N]> {
    let mut picked = [Field { number: 0, value: 0, bytes: &[] }; N];
    let mut unread = Unread(message);
    while let Some(field) = unread.field()? {
        if let Some(index) = numbers.iter().position(|&number| number == field.number) {
            picked[index] = field;
        }
    }
    Ok(picked)
}

/// Calls `visit` with each field of `message` that has this number.
#[inline]
pub fn each<'a>(
    message: &'a [u8],
    number: u32,
    mut visit: impl FnMut(Field<'a>) -> Decoded,
) -> Decoded {
    let mut unread = Unread(message);
    while let Some(field) = unread.field()? {
        if field.number == number {
            visit(field)?;
        }
    }
    Ok(())
}

impl Field<'_> {
    pub fn is_present(&self) -> bool {
        self.number != 0
    }
}
