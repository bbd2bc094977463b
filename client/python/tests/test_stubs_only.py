"""docs/protocol.md, followed with the generated stubs and gRPC's default limits alone."""

import uuid

import grpc
import numpy as np
import pytest

from gemmd.v1 import (
    buffer_pb2,
    gemm_pb2,
    matrix_pb2,
    prepared_pb2,
    program_pb2,
    service_pb2,
    service_pb2_grpc,
)


def test_upload_publish_multiply_and_read_back(server, ints):
    weights, x = ints(1200, 1000), ints(1100, 1200)
    f32 = matrix_pb2.DATA_TYPE_F32

    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GemmServiceStub(channel)
        limits = stub.GetServerInfo(service_pb2.GetServerInfoRequest()).limits
        chunk = min(2 << 20, limits.max_message_bytes // 4)

        def upload(array):
            description = matrix_pb2.Matrix(type=f32, rows=array.shape[0], cols=array.shape[1])
            buffer = stub.CreateBuffer(
                buffer_pb2.CreateBufferRequest(description=description)
            ).buffer
            data = array.tobytes()
            writes = [
                stub.WriteBuffer.future(
                    buffer_pb2.WriteBufferRequest(
                        buffer={"id": buffer.id, "offset": offset},
                        data=data[offset : offset + chunk],
                        options={"request_id": uuid.uuid4().hex},
                    )
                )
                for offset in range(0, len(data), chunk)
            ]
            for write in writes:
                write.result()
            return buffer

        publication = {"id": upload(weights).id, "name": "stubs/weights"}
        stub.PublishBuffers(buffer_pb2.PublishBuffersRequest(buffers=[publication]))
        a = upload(x).matrix
        d = stub.Gemm(
            gemm_pb2.GemmRequest(
                a=a, b={"buffer": {"name": "stubs/weights"}}, output={"new_buffer": {}}
            )
        ).d

        size = d.rows * d.cols * 4
        reads = [
            stub.ReadBuffer.future(
                buffer_pb2.ReadBufferRequest(
                    buffer={"id": d.buffer.id, "offset": offset}, bytes=min(chunk, size - offset)
                )
            )
            for offset in range(0, size, chunk)
        ]
        data = b"".join(read.result().data for read in reads)
        for buffer in (a.buffer, d.buffer, {"name": "stubs/weights"}):
            stub.DeleteBuffer(buffer_pb2.DeleteBufferRequest(buffer=buffer))

    np.testing.assert_array_equal(np.frombuffer(data, "<f4").reshape(d.rows, d.cols), x @ weights)


def test_prepare_run_and_pack_calls_on_a_stream(server, ints):
    weights, batches = ints(4, 3), ints(5, 2, 4)
    f32 = matrix_pb2.DATA_TYPE_F32
    product = {
        "a": {"value": "x"},
        "b": {"type": f32, "rows": 4, "cols": 3, "data": weights.tobytes()},
    }

    with grpc.insecure_channel(server.address) as channel:
        stub = service_pb2_grpc.GemmServiceStub(channel)
        prepared = stub.PrepareProgram(
            prepared_pb2.PrepareProgramRequest(
                inputs=[{"name": "x", "type": f32, "cols": 4, "open_rows": True}],
                ops=[{"gemm": product}],
            )
        )
        assert prepared.returning_ops == [0]
        call = program_pb2.RunProgramRequest(
            handle=prepared.handle, inputs=[{"data": batches.tobytes()}]
        )
        d = stub.RunProgram(call).results[0].gemm.d
        assert (d.rows, d.cols, d.data) == (10, 3, (batches @ weights).tobytes())

        # The same bytes, as five calls of two rows each.
        entry = {"tag": 100, "prepared": call, "calls": len(batches)}
        products = {}
        for reply in stub.ExecuteStream(iter([program_pb2.ExecuteStreamRequest(programs=[entry])])):
            for result in reply.results:
                data = np.frombuffer(result.response.results[0].gemm.d.data, "<f4")
                products.update(enumerate(data.reshape(max(result.calls, 1), 2, 3), result.tag))
        np.testing.assert_array_equal([products[tag] for tag in range(100, 105)], batches @ weights)

        call.handle = "unknown"
        with pytest.raises(grpc.RpcError) as caught:
            stub.RunProgram(call)
        assert caught.value.code() == grpc.StatusCode.NOT_FOUND
