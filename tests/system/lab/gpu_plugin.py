"""The fake driver's GPUs, offered to a real kubelet. Run by kubelet.sh.

GPUs 0 and 1 are nvidia.com/gpu, GPU 2 is two replicas of nvidia.com/gpu.shared, GPU 3
is left to DRA, and the rest of LAB_GPUS are nvidia.com/gpu.more. With LAB_SHARING, it
also imitates the device ids of other plugins, and has a NIC for DRA. The few messages
are encoded by hand, so only grpcio is needed.
"""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

KUBELET = "unix:///var/lib/kubelet/"
GPU_COUNT = int(os.environ.get("LAB_GPUS", "16"))
UUIDS = [b"GPU-fa4e0000-0000-4000-8000-%012x" % index for index in range(GPU_COUNT)]

# A gRPC server stops when nothing refers to it.
servers = []


def field(number, data):
    """A length-delimited field of less than 16 KiB."""
    size = len(data)
    length = [size] if size < 128 else [size & 127 | 128, size >> 7]
    return bytes([number << 3 | 2, *length]) + data


def message(*values):
    """A message whose fields are numbered from 1, in this order."""
    return b"".join(field(number, value) for number, value in enumerate(values, 1))


def serve(socket, service, streams=None, **calls):
    handlers = {}
    for name, call in calls.items():
        handlers[name] = grpc.unary_unary_rpc_method_handler(call)
    for name, stream in (streams or {}).items():
        handlers[name] = grpc.unary_stream_rpc_method_handler(stream)

    generic = grpc.method_handlers_generic_handler(service, handlers)
    server = grpc.server(ThreadPoolExecutor(4), [generic])
    server.add_insecure_port(KUBELET + socket)
    server.start()
    servers.append(server)


def offer(name, device_ids, domain="nvidia.com"):
    """Registers a device plugin for the resource DOMAIN/NAME."""

    def list_and_watch(_request, context):
        done = threading.Event()
        context.add_callback(done.set)
        devices = [message(device_id, b"Healthy") for device_id in device_ids]
        yield b"".join(field(1, device) for device in devices)
        done.wait()

    serve(
        f"device-plugins/{name}.sock",
        "v1beta1.DevicePlugin",
        {"ListAndWatch": list_and_watch},
        GetDevicePluginOptions=lambda *_: b"",
        Allocate=lambda *_: field(1, b""),
    )

    options = [("grpc.default_authority", "localhost")]
    kubelet = grpc.insecure_channel(KUBELET + "device-plugins/kubelet.sock", options)
    register = kubelet.unary_unary("/v1beta1.Registration/Register")
    endpoint = f"{name}.sock".encode()
    resource = f"{domain}/{name}".encode()
    register(message(b"v1beta1", endpoint, resource), wait_for_ready=True)


def answer_claims(device):
    """Answers for each claim, which is known by the one UID in it."""

    def answer(request, _context):
        uids = re.findall(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", request)
        return b"".join(field(1, message(uid, device)) for uid in uids)

    return answer


def offer_through_dra(driver, device):
    pool = field(2, b"node1")
    device_name = field(3, device)
    cdi_id = field(4, b"lab/gpu=a")
    socket = f"{driver}.sock"
    serve(
        socket,
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin",
        NodePrepareResources=answer_claims(field(1, pool + device_name + cdi_id)),
        NodeUnprepareResources=answer_claims(b""),
    )

    plugin_info = message(
        b"DRAPlugin",
        driver.encode(),
        f"/var/lib/kubelet/{socket}".encode(),
        b"v1.DRAPlugin",
    )
    serve(
        f"plugins_registry/{socket}",
        "pluginregistration.Registration",
        GetInfo=lambda *_: plugin_info,
        NotifyRegistrationStatus=lambda *_: b"",
    )


offer("gpu", UUIDS[:2])
offer("gpu.shared", [UUIDS[2] + b"::0", UUIDS[2] + b"::1"])
offer("gpu.more", UUIDS[4:])
offer_through_dra("gpu.nvidia.com", b"gpu-a")
if os.environ.get("LAB_SHARING"):
    slots = [UUIDS[0] + b"-%d" % number for number in range(10)]
    memory = [UUIDS[2] + b"-memory-%d" % number for number in range(8)]
    offer("gpu.hami", slots)
    offer("vgpu-number", slots, "volcano.sh")
    offer("vgpu-memory", memory, "volcano.sh")
    offer("vgpu", [b"slot-0"], "example.com")
    offer_through_dra("nic.example.com", b"nic-a")
servers[0].wait_for_termination()
