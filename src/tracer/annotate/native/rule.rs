//! How to get from a frame to its caller, as a module's `.eh_frame` says.
//!
//! That section has a small program for each function. We run it once for each call site, and keep
//! only what it says about three registers. DWARF calls the caller's stack pointer the CFA.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, Encoding, EndianSlice, NativeEndian, Operation,
    Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};

use super::registers::Registers;
use crate::os::loaded_object::LoadedObject;

#[cfg(target_arch = "x86_64")]
mod arch {
    use gimli::{Register, X86_64};

    pub const SP: Register = X86_64::RSP;
    pub const FP: Register = X86_64::RBP;
    pub const ADDRESS_BITS: usize = usize::MAX;
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use gimli::{AArch64, Register};

    pub const SP: Register = AArch64::SP;
    pub const FP: Register = AArch64::X29;
    /// Pointer authentication puts a signature in the other bits of a return address.
    pub const ADDRESS_BITS: usize = (1 << 48) - 1;
}

type Section<'a> = EhFrame<EndianSlice<'a, NativeEndian>>;

/// What is known about the caller of a frame that is at one call site.
#[derive(Clone, Copy)]
pub enum UnwindRule {
    Caller {
        cfa: Cfa,
        /// The return address is saved at this offset from the CFA.
        return_address: i32,
        fp: SavedFp,
    },
    /// The function is the first of its thread, and has no caller.
    Outermost,
    /// The module has no rule for the address, or one that needs other registers.
    Unknown,
}

/// How to find the CFA. Each number is an offset from the register.
#[derive(Clone, Copy)]
pub enum Cfa {
    FromSp(i32),
    FromFp(i32),
    /// GCC saves it on the stack in some functions that align their stack.
    SavedAtFp(i32),
}

/// Where the caller's frame pointer is.
#[derive(Clone, Copy)]
pub enum SavedFp {
    Unchanged,
    AtCfa(i32),
    AtFp(i32),
}

impl UnwindRule {
    /// Returns the rule for the instruction of `object` that holds `address`.
    pub fn at(address: usize, object: &LoadedObject<'_>) -> Self {
        Self::from_tables(address as u64, object).unwrap_or(Self::Unknown)
    }

    fn from_tables(address: u64, object: &LoadedObject<'_>) -> Option<Self> {
        let (index, _) = object.segments(libc::PT_GNU_EH_FRAME).next()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.start as u64);
        let index = EhFrameHdr::new(object.bytes_from(index.start)?, NativeEndian);
        let index = index.parse(&bases, size_of::<usize>() as u8).ok()?;
        let start = index.eh_frame_ptr().direct().ok()?;
        let mut section = EhFrame::new(object.bytes_from(start as usize)?, NativeEndian);
        if cfg!(target_arch = "aarch64") {
            section.set_vendor(gimli::Vendor::AArch64);
        }
        let bases = bases.set_eh_frame(start);
        let function = index
            .table()?
            .fde_for_address(&section, &bases, address, EhFrame::cie_from_offset)
            .ok()?;
        let mut context = UnwindContext::new();
        let row = function.unwind_info_for_address(&section, &bases, &mut context, address).ok()?;

        let return_address = match row.register(function.cie().return_address_register())? {
            RegisterRule::Undefined => return Some(Self::Outermost),
            RegisterRule::Offset(offset) => offset.try_into().ok()?,
            _ => return None,
        };
        let from_fp = |expression| offset_from_fp(expression, &section, function.cie().encoding());
        let cfa = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Cfa::of(register, offset)?,
            CfaRule::Expression(expression) => match from_fp(expression)? {
                (offset, true) => Cfa::SavedAtFp(offset),
                (offset, false) => Cfa::FromFp(offset),
            },
        };
        let fp = match row.register(arch::FP) {
            None | Some(RegisterRule::SameValue) => SavedFp::Unchanged,
            Some(RegisterRule::Offset(offset)) => SavedFp::AtCfa(offset.try_into().ok()?),
            Some(RegisterRule::Expression(expression)) => match from_fp(expression)? {
                (offset, false) => SavedFp::AtFp(offset),
                (_, true) => return None,
            },
            Some(_) => return None,
        };
        Some(Self::Caller { cfa, return_address, fp })
    }

    /// Returns `None` if the frame has no caller, or if the rule leads anywhere but up the stack.
    #[inline]
    pub fn caller_of(
        self,
        frame: &Registers,
        read: &mut impl FnMut(usize) -> Option<usize>,
    ) -> Option<Registers> {
        let Self::Caller { cfa, return_address, fp } = self else { return None };
        let add = |base: usize, offset: i32| base.wrapping_add_signed(offset as isize);
        let sp = match cfa {
            Cfa::FromSp(offset) => add(frame.sp, offset),
            Cfa::FromFp(offset) => add(read(frame.fp_at)?, offset),
            Cfa::SavedAtFp(offset) => {
                let fp = read(frame.fp_at)?;
                read(add(fp, offset))?
            }
        };
        let fp_at = match fp {
            SavedFp::Unchanged => frame.fp_at,
            SavedFp::AtCfa(offset) => add(sp, offset),
            SavedFp::AtFp(offset) => add(read(frame.fp_at)?, offset),
        };
        let pc = read(add(sp, return_address))? & arch::ADDRESS_BITS;
        if sp > frame.sp { Some(Registers { pc, sp, fp_at }) } else { None }
    }

    pub fn is_outermost(self) -> bool {
        matches!(self, Self::Outermost)
    }
}

impl Cfa {
    fn of(register: Register, offset: i64) -> Option<Self> {
        let offset = offset.try_into().ok()?;
        match register {
            arch::SP => Some(Self::FromSp(offset)),
            arch::FP => Some(Self::FromFp(offset)),
            _ => None,
        }
    }
}

/// Reads an expression that adds an offset to the frame pointer. Returns the offset, and whether
/// the expression then loads the word at that address.
fn offset_from_fp(
    expression: UnwindExpression<usize>,
    section: &Section<'_>,
    encoding: Encoding,
) -> Option<(i32, bool)> {
    let mut operations = expression.get(section).ok()?.operations(encoding);
    let mut next = || operations.next().ok();
    let Operation::RegisterOffset { register: arch::FP, offset, .. } = next()?? else {
        return None;
    };
    let loads = match (next()?, next()?) {
        (None, _) => false,
        (Some(Operation::Deref { .. }), None) => true,
        _ => return None,
    };
    Some((offset.try_into().ok()?, loads))
}
