//! The manual's links, and the commands that it shows.

mod commands;
mod curl;
mod fixtures;
mod flags;
mod links;
mod omissions;
mod page;
mod reader;
