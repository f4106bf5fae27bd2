//! A track is read back by the kind that is written on it, whatever its title says.
