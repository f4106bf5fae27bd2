//! Files that are too large or too strange to import get a result or a refusal that names a limit.
