//! The library as a program uses it.

use bytes::Bytes;
use futures_util::{TryStreamExt, stream};
use half::bf16;
use tenside::client::{Client, Code, Credentials};
use tenside::proto::run_stream_response::Outcome;
use tenside::proto::{
    Column, CountRowsRequest, CreateTableRequest, DeleteRowsRequest, DownloadRequest, Dtype,
    GetRowsRequest, GetTableRequest, ListRequest, LoadRequest, RunRequest, RunStreamRequest,
    SaveRequest, SearchRowsRequest, TensorData, TransposeRequest, UploadHeader, UpsertRowsRequest,
};
use tenside::server::{Config, Server};

async fn bind(address: &str) -> Server {
    let config =
        Config::from_flags(["--listen", address, "--threads=2", "--store=memory"]).unwrap();
    Server::bind(config).await.unwrap()
}

async fn session_at(address: &str) -> Client {
    let server = bind(address).await;
    let address = server.addresses().remove(0);
    tokio::spawn(server.serve(std::future::pending()));
    let client = Client::connect(&address).await.unwrap();
    client.create_session(Default::default()).await.unwrap()
}

async fn session() -> Client {
    session_at("127.0.0.1:0").await
}

#[tokio::test]
async fn a_slice_of_many_chunks_comes_back_over_either_socket() {
    let folder = tempfile::tempdir().unwrap();
    let unix = format!("unix://{}/socket", folder.path().display());
    let elements: Vec<i64> = (0..1_500_003).map(|nth| nth * nth - 7).collect();
    for address in ["127.0.0.1:0", &unix] {
        let session = session_at(address).await;
        let sent = session.upload("", &[500_001, 3], &elements).await.unwrap();
        let (handle, got) = session.download::<i64>(&sent.name).await.unwrap();
        assert_eq!(handle, sent);
        assert!(got == elements);
    }
}

#[tokio::test]
async fn a_local_file_is_loaded_with_progress_up_to_its_total() {
    let folder = tempfile::tempdir().unwrap();
    let volume = format!("--volume=files={},rw", folder.path().display());
    let config = Config::from_flags(["--listen=127.0.0.1:0", "--store=memory", &volume]).unwrap();
    let server = Server::bind(config).await.unwrap();
    let address = server.addresses().remove(0);
    tokio::spawn(server.serve(std::future::pending()));
    let client = Client::connect(&address).await.unwrap();
    let elements: Vec<i32> = (0..1_000_000).collect();
    client
        .upload("shared/old/w", &[1000, 1000], &elements)
        .await
        .unwrap();
    let mut save = SaveRequest::default();
    save.volume = "files".into();
    save.path = "m.safetensors".into();
    save.prefix = Some("shared/old/".into());
    client.save(save).await.unwrap();

    let mut request = LoadRequest::default();
    request.prefix = "shared/new/".into();
    let mut reports = Vec::new();
    let progress = |done, total| reports.push((done, total));
    let loaded = client.upload_file(folder.path(), request, progress).await;
    let (handle, got) = client.download::<i32>("shared/new/w").await.unwrap();
    assert_eq!(loaded.unwrap().tensors["w"], handle);
    assert!(got == elements);
    assert!(reports.len() > 3 && reports.is_sorted());
    assert_eq!(reports.last(), Some(&(4_000_000, 4_000_000)));
}

#[tokio::test]
async fn a_view_comes_down_in_row_major_order() {
    let session = session().await;
    let elements = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0].map(bf16::from_f32);
    session.upload("x", &[2, 3], &elements).await.unwrap();
    let mut request = TransposeRequest::default();
    (request.name, request.input) = ("t".into(), "x".into());
    session.transpose(request).await.unwrap();
    let (handle, got) = session.download::<bf16>("t").await.unwrap();
    assert_eq!(handle.shape, [3, 2]);
    assert_eq!(got, [1.0, 4.0, 2.0, 5.0, 3.0, 6.0].map(bf16::from_f32));
}

#[tokio::test]
async fn a_slice_that_does_not_fit_its_shape_binds_nothing() {
    let session = session().await;
    for (len, reason) in [(3, "UPLOAD_INCOMPLETE"), (9 << 20, "INVALID_DATA")] {
        let error = session.upload("x", &[4], &vec![0u8; len]).await;
        assert_eq!(error.unwrap_err().reason(), Some(reason));
    }
    let listed = session.list(ListRequest::default()).await.unwrap();
    assert!(listed.tensors.is_empty());
}

#[tokio::test]
async fn errors_have_a_code_and_the_servers_have_a_reason() {
    let session = session().await;
    let error = session.download::<f32>("x").await.unwrap_err();
    assert_eq!(error.code(), Code::NotFound);
    assert_eq!(error.reason(), Some("NAME_NOT_FOUND"));

    session.upload("x", &[], &[1u32]).await.unwrap();
    let error = session.download::<f32>("x").await.unwrap_err();
    assert_eq!(error.to_string(), r#""x" is DTYPE_U32, not DTYPE_F32"#);

    session.close_session().await.unwrap();
    let error = session.get_session().await.unwrap_err();
    assert_eq!(error.reason(), Some("SESSION_CLOSED"));
}

#[tokio::test]
async fn an_error_has_the_figures_of_its_reason() {
    let session = session().await;
    let handle = session.upload("x", &[], &[1u8]).await.unwrap();
    let mut request = RunRequest::default();
    request.if_version.insert("x".into(), 0);
    let error = session.run(request).await.unwrap_err();
    assert_eq!(error.reason(), Some("VERSION_MISMATCH"));
    assert_eq!(error.metadata()["version"], handle.version.to_string());
}

#[tokio::test]
async fn chunks_go_up_and_a_range_comes_down_with_its_checksum() {
    let session = session().await;
    let mut header = UploadHeader::default();
    (header.name, header.dtype, header.shape) = ("x".into(), Dtype::U8.into(), vec![5]);
    let chunks = stream::iter(["<a", "", "bc>"].map(Bytes::from));
    session.upload_chunks(header, chunks).await.unwrap();

    let mut request = DownloadRequest::default();
    (request.name, request.checksum) = ("x".into(), true);
    (request.offset, request.length) = (1, Some(3));
    let mut download = session.download_chunks(request).await.unwrap();
    assert_eq!(download.next_chunk().await.unwrap().unwrap(), "abc");
    assert_eq!(download.next_chunk().await.unwrap(), None);
    // The example in FIPS 180.
    let abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(download.sha256(), Some(abc));
}

#[tokio::test]
async fn a_stream_answers_each_request_in_order() {
    let session = session().await;
    session.upload("x", &[], &[7u8]).await.unwrap();
    let requests = ["absent", "x"].map(|name| {
        let mut request = RunStreamRequest::default();
        request.run.get_or_insert_default().fetch = vec![name.into()];
        request.continue_on_error = true;
        request
    });
    let answers = session.run_stream(stream::iter(requests)).await.unwrap();
    let outcomes = answers.map_ok(|answer| answer.outcome.unwrap());
    let outcomes: Vec<_> = outcomes.try_collect().await.unwrap();
    let [Outcome::Error(error), Outcome::Run(reply)] = &outcomes[..] else {
        panic!("{outcomes:?}");
    };
    assert_eq!(error.reason, "NAME_NOT_FOUND");
    assert_eq!(reply.outputs["x"].data, [7].as_slice());
}

#[tokio::test]
async fn an_embedded_server_stops_when_told_and_removes_its_socket() {
    let folder = tempfile::tempdir().unwrap();
    let address = format!("unix://{}/socket", folder.path().display());
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let serving = tokio::spawn(bind(&address).await.serve(async { drop(stopped.await) }));
    let client = Client::connect(&address).await.unwrap();
    let info = client.get_server_info(Default::default()).await;
    assert_eq!(info.unwrap().threads, 2);

    drop(stop);
    serving.await.unwrap().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    let error = Client::connect(&address).await.unwrap_err();
    assert_eq!((error.code(), error.reason()), (Code::Unavailable, None));
}

#[tokio::test]
async fn only_an_error_that_time_may_cure_says_how_long_to_wait() {
    let config =
        Config::from_flags(["--listen=127.0.0.1:0", "--store=memory", "--max-sessions=1"]).unwrap();
    let server = Server::bind(config).await.unwrap();
    let address = server.addresses().remove(0);
    tokio::spawn(server.serve(std::future::pending()));
    let client = Client::connect(&address).await.unwrap();
    let session = client.create_session(Default::default()).await.unwrap();
    assert!(!format!("{session:?}").contains(session.session_id().unwrap()));

    let error = client.create_session(Default::default()).await.unwrap_err();
    assert!(!error.retry_after().unwrap().is_zero());
    let error = session.download::<u8>("x").await.unwrap_err();
    assert_eq!(error.retry_after(), None);
}

#[tokio::test]
async fn a_certificate_without_its_key_is_refused() {
    let address = bind("127.0.0.1:0").await.addresses().remove(0);
    let mut credentials = Credentials::default();
    credentials.client_cert = Some(Vec::new());
    let error = Client::connect_with(&address, &credentials).await;
    assert_eq!(error.unwrap_err().code(), Code::InvalidArgument);
}

#[test]
fn a_bad_flag_is_an_error_and_not_an_exit() {
    let error = Config::from_flags(["--memory-limit=lots"]).unwrap_err();
    assert!(error.to_string().contains("--memory-limit"));
}

async fn client_with_store(folder: &std::path::Path) -> Client {
    let store = format!("--store={}", folder.display());
    let config = Config::from_flags(["--listen=127.0.0.1:0", "--threads=2", &store]).unwrap();
    let server = Server::bind(config).await.unwrap();
    let address = server.addresses().remove(0);
    tokio::spawn(server.serve(std::future::pending()));
    Client::connect(&address).await.unwrap()
}

fn numbers(values: &[f64]) -> TensorData {
    let mut tensor = TensorData::default();
    tensor.values = values.into();
    tensor
}

/// A table whose keys "a", "b" and "c" have the vectors [1, 0], [0, 1] and [2, 2].
async fn fill_table(client: &Client, name: &str) {
    let mut column = Column::default();
    column.name = "vector".into();
    column.set_dtype(Dtype::F32);
    column.shape = vec![2];
    let mut create = CreateTableRequest::default();
    create.name = name.into();
    create.set_key_dtype(Dtype::String);
    create.columns = vec![column];
    client.create_table(create).await.unwrap();

    let mut upsert = UpsertRowsRequest::default();
    upsert.table = name.into();
    upsert.columns = [
        ("key".into(), TensorData::from_texts(["a", "b", "c"])),
        ("vector".into(), numbers(&[1.0, 0.0, 0.0, 1.0, 2.0, 2.0])),
    ]
    .into();
    let written = client.upsert_rows(upsert).await.unwrap();
    assert_eq!(written.table.unwrap().row_count, 3);
}

async fn vector_of(client: &Client, table: &str, key: &str) -> Vec<f64> {
    let mut get = GetRowsRequest::default();
    get.table = table.into();
    get.keys = Some(TensorData::from_texts([key]));
    get.as_values = true;
    let rows = client.get_rows(get).await.unwrap();
    rows.columns["vector"].values.clone()
}

#[tokio::test]
async fn a_table_is_filled_searched_changed_and_listed() {
    let session = session().await;
    fill_table(&session, "docs").await;
    assert_eq!(vector_of(&session, "docs", "b").await, [0.0, 1.0]);

    let mut search = SearchRowsRequest::default();
    search.table = "docs".into();
    search.column = "vector".into();
    search.queries = Some(numbers(&[1.0, 3.0]));
    search.k = Some(2);
    search.as_values = true;
    let hits = session.search_rows(search).await.unwrap();
    assert_eq!(hits.keys.unwrap().string_values, ["c", "b"]);
    assert_eq!(hits.scores.unwrap().values, [8.0, 3.0]);

    let mut delete = DeleteRowsRequest::default();
    delete.table = "docs".into();
    delete.keys = Some(TensorData::from_texts(["c", "unknown"]));
    let written = session.delete_rows(delete).await.unwrap().table.unwrap();
    let mut count = CountRowsRequest::default();
    count.table = "docs".into();
    assert_eq!(session.count_rows(count).await.unwrap().count, 2);

    let mut get = GetTableRequest::default();
    get.name = "docs".into();
    let table = session.get_table(get).await.unwrap().table.unwrap();
    assert_eq!(table.version, written.version);
    let listed = session.list(ListRequest::default()).await.unwrap().tables;
    assert_eq!((listed.len(), &listed[0].columns), (1, &table.columns));
}

#[tokio::test]
async fn a_server_starts_from_a_backup_which_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("copy");
    let client = client_with_store(&folder.path().join("store")).await;
    let elements: Vec<i32> = (0..1_000_000).collect();
    client
        .upload("shared/w", &[1_000_000], &elements)
        .await
        .unwrap();
    fill_table(&client, "shared/docs").await;

    let backup = client.backup(&copy).await.unwrap();
    assert_eq!(backup.name_count, 2);
    assert!((4_000_000..4_100_000).contains(&backup.size_bytes));
    client.upload("shared/w", &[], &[0i32]).await.unwrap();
    let error = client.backup(&copy).await.unwrap_err();
    assert!(error.to_string().ends_with("is not empty"), "{error}");

    let restored = client_with_store(&copy).await;
    assert!(restored.download::<i32>("shared/w").await.unwrap().1 == elements);
    assert_eq!(vector_of(&restored, "shared/docs", "c").await, [2.0, 2.0]);
}

#[tokio::test]
async fn a_backup_of_a_server_without_a_store_makes_no_folder() {
    let folder = tempfile::tempdir().unwrap();
    let error = session().await.backup(folder.path().join("copy")).await;
    assert_eq!(error.unwrap_err().reason(), Some("NO_STORE"));
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
