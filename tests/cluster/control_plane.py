"""Makes the node a Kubernetes cluster. Its servers are plain processes, which need no images."""

import json

from cluster.node import ADDRESS

PKI = "/etc/kubernetes/pki"
SOCKET = "/run/kubernetes-containerd.sock"
# Docker has a containerd of its own. Lowering an OOM score takes a capability that may be missing.
CONTAINERD = """
version = 2
grpc.address = "{socket}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
"""
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "type": "bridge",
    "isDefaultGateway": True,
    "ipam": {"type": "host-local", "subnet": "10.201.0.0/24"},
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 4096,
    # The host's disk may be nearly full, and no image could be pulled again.
    "evictionHard": {"memory.available": "100Mi"},
    "imageGCHighThresholdPercent": 100,
}
SERVERS = {
    "kube-apiserver": f"""
        --etcd-servers=http://127.0.0.1:2379 --advertise-address={ADDRESS}
        --service-cluster-ip-range=10.96.0.0/16 --client-ca-file={PKI}/ca.crt
        --tls-cert-file={PKI}/apiserver.crt --tls-private-key-file={PKI}/apiserver.key
        --kubelet-client-certificate={PKI}/apiserver-kubelet-client.crt
        --kubelet-client-key={PKI}/apiserver-kubelet-client.key
        --service-account-issuer=https://node --service-account-key-file={PKI}/sa.pub
        --service-account-signing-key-file={PKI}/sa.key""",
    "kube-controller-manager": "--kubeconfig=/root/.kube/config --leader-elect=false",
    "kube-scheduler": "--kubeconfig=/root/.kube/config --leader-elect=false",
    "kubelet": f"--kubeconfig=/root/.kube/config --config=/etc/kubelet.json --node-ip={ADDRESS}",
}


def start(node, images, *, pause, gpus):
    """Returns once pods can run, with `images` copied from Docker."""
    node.write("/etc/containerd/kubernetes.toml", CONTAINERD.format(socket=SOCKET, pause=pause))
    node.write("/etc/cni/net.d/pods.conf", json.dumps(POD_NETWORK))
    node.write("/etc/kubelet.json", json.dumps(KUBELET))
    node.serve("containerd", "containerd --config /etc/containerd/kubernetes.toml")
    node.serve("etcd", "etcd --data-dir=/run/etcd")
    ctr = f"ctr --address {SOCKET} --namespace k8s.io"
    node.wait_for(f"{ctr} version")
    node.run(f"docker save {' '.join(images)} | {ctr} images import -")

    node.run(f"""
        version=$(kubeadm version --output=short)
        flags="--apiserver-advertise-address={ADDRESS} --kubernetes-version=$version"
        kubeadm init phase certs all $flags
        kubeadm init phase kubeconfig super-admin $flags
        install -D /etc/kubernetes/super-admin.conf /root/.kube/config
    """)
    for name, flags in SERVERS.items():
        node.serve(name, " ".join([name, *flags.split()]))
        node.wait_for("kubectl get --raw /readyz")
    node.wait_for("kubectl wait node/node --for=condition=Ready && kubectl get sa/default")
    capacity = json.dumps({"status": {"capacity": {"nvidia.com/gpu": str(gpus)}}})
    node.run(f"kubectl patch node/node --subresource=status --patch '{capacity}'")
