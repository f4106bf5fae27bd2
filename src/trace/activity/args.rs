//! The key-value pairs that a slice shows when it is selected.

use std::sync::Arc;

use super::Name;

/// The value of an arg.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    Int(i64),
    Uint(u64),
    Float(f64),
    Text(Name),
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
value_from!(bool => Bool, i32 => Int, i64 => Int, u32 => Uint, u64 => Uint, f64 => Float);
value_from!(&str => Text, String => Text, Name => Text);

/// One key and its value.
#[derive(Clone, Debug, PartialEq)]
pub struct Arg {
    pub name: Name,
    pub value: Value,
}

impl Arg {
    pub fn new(name: &str, value: impl Into<Value>) -> Self {
        Self { name: name.into(), value: value.into() }
    }
}

/// Args that many records have in common. The encoder recognises the
/// allocation and encodes them once.
pub type SharedArgs = Arc<[Arg]>;

/// All the args of one record: those that it shares with other records, and its own.
#[derive(Clone, Debug, Default)]
pub struct Args {
    pub shared: Option<SharedArgs>,
    pub own: Box<[Arg]>,
}

impl Args {
    /// Returns the shared args, followed by the record's own.
    pub fn iter(&self) -> impl Iterator<Item = &Arg> {
        self.shared.as_deref().unwrap_or_default().iter().chain(&self.own)
    }

    /// Adds one of the record's own args.
    pub fn push(&mut self, arg: Arg) {
        self.own = std::mem::take(&mut self.own).into_iter().chain([arg]).collect();
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.iter().find(|arg| *arg.name == *name).map(|arg| &arg.value)
    }
}

impl From<Vec<Arg>> for Args {
    fn from(own: Vec<Arg>) -> Self {
        Self { shared: None, own: own.into() }
    }
}

impl From<SharedArgs> for Args {
    fn from(shared: SharedArgs) -> Self {
        Self { shared: Some(shared), own: Box::default() }
    }
}
