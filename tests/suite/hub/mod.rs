//! Downloads from a mock of the hub, into a cache that is laid out as huggingface_hub's.

mod mock;

use std::fs;
use std::path::{Path, PathBuf};

use mock::*;
use shapewise::io::TensorFile;

use crate::common::{assert_contains, fixture_file, folder};
use crate::files::gguf_part;

const LATER: &str = "2222222222222222222222222222222222222222";

fn write(path: &Path, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

fn headers(requests: &[Request], name: &str) -> Vec<String> {
    requests.iter().map(|request| request.header(name).unwrap_or("none").to_owned()).collect()
}

/// The `Authorization` of the last request.
fn last_token(hub: &Server) -> String {
    headers(&hub.all_requests(), "authorization").pop().unwrap()
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    if is_client() {
        return;
    }
    for status in [408, 429, 500, 502, 503, 504] {
        let hub = Server::new(move |request| match request.earlier {
            0 => Reply::status(status).with("Retry-After", 0),
            _ => Reply::usual(request),
        });
        fetched(&mut hub.client(&folder("hub_busy")));
        assert_eq!((hub.requests("HEAD", "data").len(), hub.requests("GET", "data").len()), (2, 2));
    }
    let cases = [
        (503, "Retry-After", "0", 6, "try again"),
        (429, "RateLimit", r#""resolvers";r=0;t=0"#, 6, "try again"),
        (429, "Retry-After", "86400", 1, "86400 seconds"),
        (400, "Retry-After", "0", 1, "400"),
    ];
    for (status, header, value, tries, cause) in cases {
        let hub = Server::new(move |_| Reply::status(status).with(header, value));
        assert_contains(&failed(&mut hub.client(&folder("hub_busy"))), &[&status.to_string(), cause]);
        assert_eq!(hub.all_requests().len(), tries);
    }
}

#[test]
fn a_download_that_breaks_off_is_resumed() {
    if is_client() {
        return;
    }
    // More breaks than there are retries, but each brings 100 bytes more.
    let hub = Server::new(|request| {
        let reply = Reply::usual(request);
        Reply { withheld: reply.body.len().saturating_sub(100), ..reply }
    });
    fetched(&mut hub.client(&folder("hub_resumed")));
    let ranges: Vec<String> = (1..10).map(|part| format!("bytes={part}00-")).collect();
    assert_eq!(headers(&hub.requests("GET", "data"), "range")[1..], ranges);

    // The second answer is the whole file again, or another part than was asked for.
    for wrong_part in [false, true] {
        let hub = Server::new(move |request| match (request.is("GET", "data"), request.earlier) {
            (true, 0) => Reply { withheld: 100, ..Reply::usual(request) },
            (true, 1) if wrong_part => Reply { body: data()[..100].to_vec(), ..Reply::status(206) }
                .with("Content-Range", "bytes 0-99/1000"),
            (true, 1) => Reply { body: data(), ..Reply::status(200) },
            _ => Reply::usual(request),
        });
        fetched(&mut hub.client(&folder("hub_resumed")));
    }

    // An answer that is complete by its own account, but shorter than the file.
    let hub = Server::new(|request| match (request.is("GET", "data"), request.earlier) {
        (true, 0) => Reply { body: data()[..900].to_vec(), ..Reply::status(200) },
        _ => Reply::usual(request),
    });
    fetched(&mut hub.client(&folder("hub_resumed")));
    assert_eq!(headers(&hub.requests("GET", "data"), "range"), ["none", "bytes=900-"]);
}

#[test]
fn a_download_that_cannot_be_finished_leaves_no_blob() {
    if is_client() {
        return;
    }
    for (is_too_long, cause) in [(false, "503"), (true, "more than its 1000 bytes")] {
        let hub = Server::new(move |request| match (request.is("GET", "data"), request.earlier) {
            (true, _) if is_too_long => Reply { body: vec![0; 2000], ..Reply::status(200) },
            (true, 0) => Reply { withheld: 100, ..Reply::usual(request) },
            (true, _) => Reply::status(503).with("Retry-After", 0),
            _ => Reply::usual(request),
        });
        let home = folder("hub_unfinished");
        assert_contains(&failed(&mut hub.client(&home)), &["cannot download its data", cause]);
        let blobs = cached(&home).join("blobs").read_dir().unwrap();
        assert_eq!(blobs.map(|blob| blob.unwrap().file_name()).collect::<Vec<_>>(), ["configtag"]);
    }
}

#[test]
fn redirects_are_followed_and_the_token_stays_with_the_hub() {
    if is_client() {
        return;
    }
    for location in
        ["http://HOST/mirror/moved/", "//HOST/mirror/moved/", "/mirror/moved/", "../../../../moved/"]
    {
        let hub = Server::new(move |request| {
            let file = request.path.rsplit('/').next().unwrap();
            if request.path.starts_with("/mirror/some/model/resolve/") {
                Reply::status(307)
                    .with("Location", location.replace("HOST", request.header("host").unwrap()) + file)
            } else if request.path.starts_with("/mirror/moved/") {
                Reply::usual(request)
            } else {
                Reply::status(404)
            }
        });
        let endpoint = format!("{}/mirror/", hub.address);
        fetched(hub.client(&folder("hub_redirects")).env("HF_ENDPOINT", endpoint).env("HF_TOKEN", "secret"));
        assert_eq!(last_token(&hub), "Bearer secret", "{location}");
    }

    // A mirror points to another server. So does the hub for a large file, which it describes itself.
    for describes in [false, true] {
        let other = Server::new(Reply::usual);
        let address = other.address.clone();
        let hub = Server::new(move |request| {
            let reply = Reply::status(302).with("Location", format!("{address}{}", request.path));
            if describes && request.path.ends_with("data") {
                return reply
                    .with("X-Repo-Commit", COMMIT)
                    .with("X-Linked-Etag", "\"sha\"")
                    .with("X-Linked-Size", 1000);
            }
            reply
        });
        let home = folder("hub_redirects");
        fetched(hub.client(&home).env("HF_TOKEN", "secret"));
        assert!(cached(&home).join("blobs").join(if describes { "sha" } else { "datatag" }).exists());
        assert_eq!(other.requests("HEAD", "data").is_empty(), describes);
        assert!(headers(&other.all_requests(), "authorization").iter().all(|token| token == "none"));
    }

    let circle = Server::new(|request| Reply::status(302).with("Location", &request.path));
    assert_contains(&failed(&mut circle.client(&folder("hub_redirects"))), &["too many redirects"]);
}

#[test]
fn a_token_is_cleaned_and_never_printed() {
    if is_client() {
        return;
    }
    let utf16: Vec<u8> = "\u{feff}secret\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(&[u8], &str, &str); 5] = [
        ("\u{feff}secret\r\n".as_bytes(), "Bearer secret", "refused Bearer ***"),
        (&utf16, "Bearer secret", "refused Bearer ***"),
        (b"secret\nsecret", "none", "was not sent"),
        ("secret\u{200b}".as_bytes(), "none", "was not sent"),
        (b"\n", "none", "set HF_TOKEN"),
    ];
    for (file, sent, cause) in cases {
        let home = folder("hub_token");
        write(&home.join(".cache/huggingface/token"), file);
        let echo = Server::new(|request| {
            let token = request.header("authorization").unwrap_or("none");
            Reply::status(403).with("X-Error-Message", format!("refused {token}"))
        });
        assert_contains(&failed(&mut echo.client(&home)), &[cause]);
        let hub = Server::new(Reply::usual);
        fetched(&mut hub.client(&home));
        assert_eq!(last_token(&hub), sent);
    }
    // Nor is a password in an address.
    let hub = Server::new(|_| Reply::status(403));
    let endpoint = hub.address.replace("//", "//user:secret@");
    assert_contains(&failed(hub.client(&folder("hub_token")).env("HF_ENDPOINT", endpoint)), &["403"]);
}

#[test]
fn four_processes_wait_for_pythons_lock_and_download_once() {
    if is_client() {
        return;
    }
    let hub = Server::new(Reply::usual);
    let home = folder("hub_lock");
    let path = home.join(".cache/huggingface/hub/.locks/models--some--model/datatag.lock");
    write(&path, "");
    let lock = fs::File::open(&path).unwrap();
    lock.lock().unwrap();
    let mut clients = [(); 4].map(|()| hub.client(&home).spawn().unwrap());
    while hub.requests("HEAD", "data").len() < 4
        && clients.iter_mut().all(|c| c.try_wait().unwrap().is_none())
    {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let early = hub.requests("GET", "data").len();
    lock.unlock().unwrap();
    clients.into_iter().for_each(|client| _ = fetched_by(&client.wait_with_output().unwrap()));
    assert_eq!(
        (early, hub.requests("GET", "data").len(), hub.requests("GET", "config.json").len()),
        (0, 1, 1)
    );
}

#[test]
fn a_blob_is_not_downloaded_again_for_another_commit_unless_it_is_cut_short() {
    if is_client() {
        return;
    }
    let hub = Server::new(Reply::usual);
    let home = folder("hub_blobs");
    fetched(&mut hub.client(&home));
    write(&cached(&home).join("refs/main"), LATER);
    assert_eq!(fetched(&mut hub.client(&home)), cached(&home).join("snapshots").join(LATER).join("data"));
    assert_eq!(hub.requests("GET", "data").len(), 1);

    write(&cached(&home).join("refs/main"), "3".repeat(40));
    write(&cached(&home).join("blobs/datatag"), "short");
    fetched(&mut hub.client(&home));
    assert_eq!(hub.requests("GET", "data").len(), 2);
}

#[test]
fn a_refusal_is_given_in_the_servers_words() {
    if is_client() {
        return;
    }
    for status in [401, 403] {
        let hub = Server::new(move |request| match request.header("authorization") {
            Some(_) => Reply::status(status)
                .with("X-Error-Code", "GatedRepo")
                .with("X-Error-Message", "Not on the list."),
            None => Reply::status(401).with("X-Error-Code", "GatedRepo").with("X-Error-Message", "Log in."),
        });
        let with_token = failed(hub.client(&folder("hub_gated")).env("HF_TOKEN", "secret"));
        assert_contains(&with_token, &["Not on the list.", "the token in HF_TOKEN"]);
        assert!(!with_token.contains("set HF_TOKEN"), "{with_token}");
        assert_contains(&failed(&mut hub.client(&folder("hub_gated"))), &["Log in.", "set HF_TOKEN"]);
    }
}

#[test]
fn a_public_model_is_fetched_despite_an_expired_token() {
    if is_client() {
        return;
    }
    let hub = Server::new(|request| match request.header("authorization") {
        Some(_) => Reply::status(401).with("X-Error-Message", "The token is expired."),
        None => Reply::usual(request),
    });
    fetched(hub.client(&folder("hub_expired")).env("HF_TOKEN", "secret"));
    assert_eq!(headers(&hub.requests("HEAD", "config.json"), "authorization"), ["Bearer secret", "none"]);
}

#[test]
fn a_cached_commit_that_is_gone_is_named_and_can_be_updated() {
    if is_client() {
        return;
    }
    // The hub gives its reason, and a mirror may not.
    for code in ["RevisionNotFound", ""] {
        let home = folder("hub_gone");
        fetched(&mut Server::new(Reply::usual).client(&home));
        let hub = Server::new(move |request| match request.path.contains(COMMIT) {
            true => Reply::status(404).with("X-Error-Code", code),
            false => Reply::usual(request).with("X-Repo-Commit", LATER),
        });
        assert_contains(&failed(hub.client(&home).env("ACTION", "weights")), &[COMMIT, "update"]);
        assert_contains(
            &failed(hub.client(&home).env("ACTION", "update").env("HF_HUB_OFFLINE", "1")),
            &["OFFLINE"],
        );
        let updated = fetched(hub.client(&home).env("ACTION", "update"));
        assert_eq!(updated, cached(&home).join("snapshots").join(LATER).join("data"));
        assert_eq!(fetched(hub.client(&home).env("HF_HUB_OFFLINE", "1")), updated);
        assert!(hub.requests("GET", "").is_empty(), "the files are the same at both commits");
    }
}

#[test]
fn a_name_can_have_a_branch_a_tag_or_a_commit() {
    if is_client() {
        return;
    }
    for (revision, in_address) in [("v1.0", "v1.0"), ("refs/pr/7", "refs%2Fpr%2F7"), (COMMIT, COMMIT)] {
        let hub = Server::new(Reply::usual);
        let home = folder("hub_revisions");
        let name = format!("some/model@{revision}");
        let path = fetched(hub.client(&home).env("MODEL", &name));
        assert_eq!(hub.all_requests()[0].path, format!("/some/model/resolve/{in_address}/config.json"));
        assert_eq!(fetched(hub.client(&home).env("MODEL", &name).env("HF_HUB_OFFLINE", "1")), path);
        let noted = |name| fs::read_to_string(cached(&home).join("refs").join(name)).ok();
        assert_eq!(
            (noted(revision).as_deref(), noted("main")),
            ((revision != COMMIT).then_some(COMMIT), None)
        );
    }
    let hub = Server::new(|_| Reply::status(404).with("X-Error-Code", "RevisionNotFound"));
    let refusal = |name| failed(hub.client(&folder("hub_revisions")).env("MODEL", name));
    assert_contains(&refusal("some/model@v9"), &["no revision `v9`"]);
    assert_contains(&refusal("some/model@../up"), &["neither a model's folder nor a name"]);
    assert_eq!(hub.all_requests().len(), 1);
}

#[test]
fn the_proxy_is_that_of_the_scheme() {
    if is_client() {
        return;
    }
    let cases: [(&[(&str, &str)], bool); 6] = [
        (&[("all_proxy", "socks5"), ("http_proxy", "http")], true),
        (&[("ALL_PROXY", "socks5"), ("HTTP_PROXY", "http")], true),
        (&[("HTTP_PROXY", "socks5"), ("http_proxy", "http")], true),
        (&[("all_proxy", "http")], true),
        (&[("https_proxy", "http")], false),
        (&[("all_proxy", "socks5"), ("no_proxy", "127.0.0.1")], false),
    ];
    for (settings, is_proxied) in cases {
        let [hub, proxy] = [(); 2].map(|()| Server::new(Reply::usual));
        let mut client = hub.client(&folder("hub_proxy"));
        for &(name, value) in settings {
            client.env(
                name,
                if name == "no_proxy" { value.to_owned() } else { proxy.address.replace("http", value) },
            );
        }
        fetched(&mut client);
        assert_eq!(
            (hub.all_requests().is_empty(), proxy.all_requests().is_empty()),
            (is_proxied, !is_proxied)
        );
    }

    let hub = Server::new(Reply::usual);
    let proxy = Server::new(|_| Reply::status(407));
    let socks = proxy.address.replace("http://", "socks5://user:secret@");
    let mut client = hub.client(&folder("hub_proxy"));
    client.env("HF_ENDPOINT", hub.address.replace("http", "https")).env("all_proxy", socks);
    assert_contains(&failed(&mut client), &["all_proxy", "set https_proxy"]);
    failed(client.env("https_proxy", &proxy.address));
    assert_eq!(proxy.requests("CONNECT", hub.address.trim_start_matches("http://")).len(), 1);
}

#[test]
fn the_cache_is_where_python_has_it() {
    if is_client() {
        return;
    }
    let cases = [
        ("HF_HOME", "~/hf", "hf/hub"),
        ("HF_HOME", "$HOME/hf", "hf/hub"),
        ("HF_HUB_CACHE", "~/${MODEL}", "some/model"),
        ("HUGGINGFACE_HUB_CACHE", "~/old", "old"),
        ("XDG_CACHE_HOME", "~/caches", "caches/huggingface/hub"),
    ];
    let hub = Server::new(Reply::usual);
    for (name, value, cache) in cases {
        let home = folder("hub_home");
        let path = fetched(hub.client(&home).env("MODEL", "some/model").env(name, value));
        assert!(path.starts_with(home.join(cache).join("models--some--model")), "{name}: {path:?}");
    }
}

#[test]
fn the_token_and_the_offline_mode_are_set_as_in_python() {
    if is_client() {
        return;
    }
    let cases: [(&[(&str, &str)], &str); 6] = [
        (&[], "Bearer usual"),
        (&[("HF_TOKEN_PATH", "~/other")], "Bearer other"),
        (&[("HUGGING_FACE_HUB_TOKEN", "old")], "Bearer old"),
        (&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "new")], "Bearer new"),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"), ("HF_TOKEN", "new")], "none"),
        (&[("HF_HUB_OFFLINE", "0"), ("TRANSFORMERS_OFFLINE", "1")], "Bearer usual"),
    ];
    for (settings, token) in cases {
        let hub = Server::new(Reply::usual);
        let home = folder("hub_settings");
        write(&home.join(".cache/huggingface/token"), "usual");
        write(&home.join("other"), "other");
        fetched(hub.client(&home).envs(settings.iter().copied()));
        assert_eq!(last_token(&hub), token, "{settings:?}");
    }
    let hub = Server::new(Reply::usual);
    let offline = failed(hub.client(&folder("hub_settings")).env("TRANSFORMERS_OFFLINE", "Yes"));
    assert_contains(&offline, &["not cached, and TRANSFORMERS_OFFLINE is set"]);
    assert!(hub.all_requests().is_empty());
}

#[test]
fn each_time_out_ends_the_wait_for_its_own_request() {
    if is_client() {
        return;
    }
    for (name, method) in [("HF_HUB_ETAG_TIMEOUT", "HEAD"), ("HF_HUB_DOWNLOAD_TIMEOUT", "GET")] {
        // A client that waits for the first answer is refused.
        let hub = Server::new(move |request| match request.is(method, "data") && request.earlier == 0 {
            true => Reply { stalls: true, ..Reply::status(403) },
            false => Reply::usual(request),
        });
        fetched(hub.client(&folder("hub_time_outs")).env(name, "0.5"));

        let hub = Server::new(Reply::usual);
        for seconds in ["0", "1500000000", "99999999999999999999999"] {
            fetched(hub.client(&folder("hub_time_outs")).env(name, seconds));
        }
        assert_contains(&failed(hub.client(&folder("hub_time_outs")).env(name, "soon")), &[name, "seconds"]);
    }
}

/// A home whose cache has a config and a tokenizer, and no word on other files.
fn filled_by_python(name: &str) -> PathBuf {
    let home = folder(name);
    let snapshot = cached(&home).join("snapshots").join(COMMIT);
    write(&cached(&home).join("refs/main"), COMMIT);
    write(&snapshot.join("config.json"), r#"{"eos_token_id": 1}"#);
    write(&snapshot.join("tokenizer.json"), fs::read(fixture_file("../models/tokenizer.json")).unwrap());
    write(&snapshot.join("data"), data());
    home
}

/// The usual answer, for a model that also has a tokenizer and a `generation_config.json`.
fn with_settings(request: &Request) -> Reply {
    let (tag, body) = match request.path.rsplit('/').next().unwrap() {
        "generation_config.json" => ("generationtag", br#"{"eos_token_id": 2}"#.to_vec()),
        "tokenizer.json" => ("tokenizertag", fs::read(fixture_file("../models/tokenizer.json")).unwrap()),
        _ => return Reply::usual(request),
    };
    Reply { body, ..Reply::status(200).with("X-Repo-Commit", COMMIT).with("ETag", tag) }
}

fn busy() -> Reply {
    Reply::status(503).with("Retry-After", 0)
}

#[test]
fn a_cache_that_python_filled_does_not_wait_for_a_hub_that_is_down() {
    if is_client() {
        return;
    }
    for stalls in [false, true] {
        // A client that waits for the stalled answer finds the hub alive, and asks on.
        let hub = Server::new(move |request| match stalls {
            true => Reply {
                stalls: request.earlier == 0 && request.is("HEAD", "/config.json"),
                ..with_settings(request)
            },
            false => busy(),
        });
        assert_eq!(end_tokens(&mut hub.client(&filled_by_python("hub_down"))), "[1]");
        assert_eq!(hub.all_requests().len(), 1);
    }

    // `snapshot_download` leaves a list of the commit's files.
    let (hub, home) = (Server::new(|_| busy()), filled_by_python("hub_down"));
    let listing = r#"{"format_version": 1, "files": {"config.json": {"size": 19}, "tokenizer.json": {}}}"#;
    write(&cached(&home).join(format!("trees/{COMMIT}.json")), listing);
    assert_eq!(end_tokens(&mut hub.client(&home)), "[1]");
    assert!(hub.all_requests().is_empty());

    // A mirror's bare 404 is not believed for good, but for as long as it is down.
    let mirror = Server::new(|request| match with_settings(request) {
        reply if reply.status == 404 => Reply::status(404),
        reply => reply,
    });
    let home = folder("hub_down");
    assert_eq!(end_tokens(&mut mirror.client(&home)), "[2]");
    assert_eq!(end_tokens(&mut hub.client(&home)), "[2]");
    assert_eq!(hub.all_requests().len(), 1);
}

#[test]
fn a_file_that_the_model_may_well_have_is_waited_for() {
    if is_client() {
        return;
    }
    // The hub is alive, and only this file takes a second try.
    let hub =
        Server::new(|request| match request.earlier == 0 && request.is("HEAD", "generation_config.json") {
            true => busy(),
            false => with_settings(request),
        });
    assert_eq!(end_tokens(&mut hub.client(&filled_by_python("hub_patient"))), "[2]");

    // Each file takes a second try. One cache lists the file, and another was filled by us, who never asked for it.
    let listed = filled_by_python("hub_patient");
    let listing = r#"{"format_version": 1, "files": {"generation_config.json": {}}}"#;
    write(&cached(&listed).join(format!("trees/{COMMIT}.json")), listing);
    let own = folder("hub_patient_own");
    fetched(&mut hub.client(&own));
    for home in [listed, own] {
        let hub = Server::new(|request| if request.earlier == 0 { busy() } else { with_settings(request) });
        assert_eq!(end_tokens(&mut hub.client(&home)), "[2]");
    }

    let hub = Server::new(|_| busy());
    let refusal = failed(hub.client(&filled_by_python("hub_patient")).env("ACTION", "weights"));
    assert_contains(&refusal, &["model.safetensors", "503"]);
}

#[test]
fn all_parts_of_a_split_gguf_file_are_fetched() {
    if is_client() {
        return;
    }
    for parts in [3, 2] {
        let hub = Server::new(move |request| {
            let is_wanted = |(name, _): &(String, _)| request.path.ends_with(&format!("/F32/{name}"));
            let Some((name, body)) = (1..=parts).map(gguf_part).find(is_wanted) else {
                return Reply::usual(request);
            };
            Reply { body, ..Reply::status(200).with("X-Repo-Commit", COMMIT).with("ETag", &name[..11]) }
        });
        let mut client = hub.client(&folder("hub_split"));
        client.env("MODEL", format!("some/model/F32/{}", gguf_part(1).0)).env("ACTION", "tensors");
        if parts == 3 {
            let whole = TensorFile::open(fixture_file("../gguf/qwen2.gguf")).unwrap();
            assert_eq!(tensors(&mut client), whole.entries().len());
        } else {
            assert_contains(&failed(&mut client), &["its part model-00003-of-00003.gguf is missing"]);
        }
    }
}
