//! A hub on this machine, and a process that fetches from it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shapewise::Result;
use shapewise::models::{ModelFiles, Tokenizer};

use crate::common::{child, child_path};

pub const COMMIT: &str = "1111111111111111111111111111111111111111";

/// The contents of the file `data`.
pub fn data() -> Vec<u8> {
    (0..1000).map(|at| (at % 251) as u8).collect()
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: Vec<(String, String)>,
    /// How many requests with this method and path came before it.
    pub earlier: usize,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| &value[..])
    }

    pub fn is(&self, method: &str, file: &str) -> bool {
        self.method == method && self.path.ends_with(file)
    }
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// So many bytes at the end are announced, but never sent.
    pub withheld: usize,
    /// It answers only if the client is still there after a long time.
    pub stalls: bool,
}

impl Reply {
    pub fn status(status: u16) -> Self {
        Self { status, ..Self::default() }
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.retain(|(key, _)| *key != name);
        self.headers.push((name, value.to_string()));
        self
    }

    /// What the hub answers for a model with the files `config.json` and `data`, at any revision.
    pub fn usual(request: &Request) -> Self {
        let (tag, body) = match request.path.rsplit('/').next().unwrap() {
            "config.json" => ("configtag", b"{}".to_vec()),
            "data" => ("datatag", data()),
            _ => return Self::status(404).with("X-Error-Code", "EntryNotFound"),
        };
        let reply = Self::status(200).with("X-Repo-Commit", COMMIT).with("ETag", format!("\"{tag}\""));
        let Some(range) = request.header("range") else { return Self { body, ..reply } };
        let start: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
        let range = format!("bytes {start}-{}/{}", body.len() - 1, body.len());
        Self { status: 206, body: body[start..].to_vec(), ..reply.with("Content-Range", range) }
    }
}

pub struct Server {
    pub address: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn new(answer: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server =
            Self { address: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let log = server.log.clone();
        let serve = Arc::new(move |mut stream: std::net::TcpStream| {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let lines: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            let mut words = lines.first()?.split(' ').map(str::to_owned);
            let (method, path) = (words.next()?, words.next()?);
            let headers = lines.iter().filter_map(|line| line.split_once(": "));
            let headers = headers.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
            let request = {
                let mut log = log.lock().unwrap();
                let earlier = log.iter().filter(|other| other.method == method && other.path == path).count();
                log.push(Request { method, path, headers, earlier });
                log.last()?.clone()
            };

            let reply = answer(&request);
            if reply.stalls {
                stream.set_read_timeout(Some(Duration::from_secs(20))).ok()?;
                stream.read(&mut [0]).err()?;
            }
            let mut head =
                format!("HTTP/1.1 {} Mock\r\nContent-Length: {}\r\n", reply.status, reply.body.len());
            reply.headers.iter().for_each(|(name, value)| head += &format!("{name}: {value}\r\n"));
            let sent = if request.method == "GET" { reply.body.len() - reply.withheld } else { 0 };
            stream
                .write_all(&[head.as_bytes(), b"Connection: close\r\n\r\n", &reply.body[..sent]].concat())
                .ok()
        });
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let serve = serve.clone();
                std::thread::spawn(move || serve(stream));
            }
        });
        server
    }

    pub fn all_requests(&self) -> Vec<Request> {
        self.log.lock().unwrap().clone()
    }

    pub fn requests(&self, method: &str, file: &str) -> Vec<Request> {
        self.all_requests().into_iter().filter(|request| request.is(method, file)).collect()
    }

    /// A process with the home folder `home` that fetches from this server, and has none of the user's settings.
    ///
    /// The settings are variables of the environment, which a test cannot change for itself alone. So this is the
    /// running test again, which must begin with [`is_client`].
    pub fn client(&self, home: &Path) -> Command {
        let mut command = child("", home);
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            let is_setting =
                ["HF_", "HUGGING", "TRANSFORMERS_", "XDG_"].iter().any(|start| upper.starts_with(start));
            if is_setting || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command
            .current_dir(home)
            .env("HOME", home)
            .env("USERPROFILE", home)
            .env("HF_ENDPOINT", &self.address);
        command
    }
}

/// The model's folder in the usual cache.
pub fn cached(home: &Path) -> PathBuf {
    home.join(".cache/huggingface/hub/models--some--model")
}

/// In a client, fetches the file `data` of the model `MODEL`, and prints how that went.
pub fn is_client() -> bool {
    let fetch = || -> Result<PathBuf> {
        let name = std::env::var("MODEL").unwrap_or("some/model".to_owned());
        let files = match std::env::var("ACTION").as_deref() {
            Ok("update") => ModelFiles::update(name)?,
            Ok("weights") => return ModelFiles::open(name)?.weights().map(|_| PathBuf::new()),
            Ok("tensors") => {
                println!("\ntensors {}", ModelFiles::open(name)?.weights()?.entries().len());
                return Ok(PathBuf::new());
            }
            Ok("settings") => {
                let files = ModelFiles::open(name)?;
                Tokenizer::load(&files)?;
                println!("\nend tokens {:?}", files.end_tokens()?);
                files
            }
            _ => ModelFiles::open(name)?,
        };
        files.path("data")
    };
    match child_path().map(|_| fetch()) {
        Some(Ok(path)) => println!("\nfetched {}", path.display()),
        Some(Err(error)) => println!("\nfailed {error}"),
        None => return false,
    }
    true
}

fn printed(output: &Output, label: &str) -> String {
    let all = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(!all.contains("secret"), "{all}");
    all.lines().find_map(|line| line.strip_prefix(label)).unwrap_or_else(|| panic!("{all}")).to_owned()
}

/// Where a client has put the whole of `data`. It must not have printed anything `secret`.
pub fn fetched_by(output: &Output) -> PathBuf {
    let path = PathBuf::from(printed(output, "fetched "));
    assert_eq!(std::fs::read(&path).unwrap(), data());
    path
}

pub fn fetched(client: &mut Command) -> PathBuf {
    fetched_by(&client.output().unwrap())
}

/// The end tokens that a client finds, after it has loaded the tokenizer.
pub fn end_tokens(client: &mut Command) -> String {
    printed(&client.env("ACTION", "settings").output().unwrap(), "end tokens ")
}

/// How many tensors a client finds, if its `ACTION` is to count them.
pub fn tensors(client: &mut Command) -> usize {
    printed(&client.output().unwrap(), "tensors ").parse().unwrap()
}

/// The client's error. It must not have printed anything `secret`.
pub fn failed(client: &mut Command) -> String {
    printed(&client.output().unwrap(), "failed ")
}
