"""Uses the sample models through tritonclient: `with_tritonclient.py ADDRESS TOKEN`.

It runs in the tool set `triton`, and prints what it got as JSON.
"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


def inputs(**arrays):
    made = []
    for name, array in arrays.items():
        made.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        made[-1].set_data_from_numpy(array)
    return made


def status_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")
    return "OK"


def main(address, token):
    client = triton.InferenceServerClient(address)
    signed = {"headers": {"authorization": f"Bearer {token}"}}
    features = inputs(features=np.arange(8, dtype=np.float32).reshape(2, 4))
    many = inputs(features=np.ones((500_000, 4), np.float32))
    texts = inputs(texts=np.array(["the ferry", "é"], object))
    top = [triton.InferRequestedOutput("logits", class_count=2)]
    logits = [triton.InferRequestedOutput("logits")]

    def infer(model, given, output, **options):
        return client.infer(model, given, **signed, **options).as_numpy(output)

    got = {
        "ready": [
            client.is_server_live(**signed),
            client.is_server_ready(**signed),
            client.is_model_ready("linear", **signed),
        ],
        "models": [each.name for each in client.get_model_repository_index(**signed).models],
        "inputs": client.get_model_metadata("embed", as_json=True, **signed)["inputs"],
        "config": client.get_model_config("linear", as_json=True, **signed)["config"]["input"],
        "logits": infer("linear", features, "logits", outputs=logits).tolist(),
        "gzip": infer("linear", features, "logits", compression_algorithm="gzip").tolist(),
        "large": infer("linear", many, "logits").shape,
        "embeddings": infer("embed", texts, "embeddings").tolist(),
        "refusals": [
            status_of(client.infer, "linear", features),
            status_of(client.infer, "linear", features, outputs=top, **signed),
            status_of(client.infer, "linear", features, sequence_id=3, **signed),
            status_of(client.infer, "linear", features, model_version="1", **signed),
            status_of(client.load_model, "linear", **signed),
        ],
    }
    replies = queue.Queue()
    client.start_stream(lambda result, error: replies.put(error or result), **signed)
    for model in ["absent", "linear"]:
        client.async_stream_infer(model, features, enable_empty_final_response=True)
    got["stream"] = [
        str(replies.get(timeout=30)),
        replies.get(timeout=30).as_numpy("logits").tolist(),
    ]
    client.stop_stream()
    [statistics] = client.get_inference_statistics("linear", **signed).model_stats
    got["counts"] = [statistics.inference_count, statistics.inference_stats.success.count]
    print(json.dumps(got))


if __name__ == "__main__":
    main(*sys.argv[1:])
