#!/usr/bin/env bash
# A real Kubernetes API (etcd + kube-apiserver, RBAC, service-account tokens) on loopback.
# No controllers, scheduler or kubelet: see kubelet.sh for those. Every fresh `up` starts empty.
#   kube.sh up DIR | down DIR
# KUBE_ADDR and KUBE_PORT say where it listens. DIR/admin.kubeconfig leads to it.
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=lib.sh
. "$(dirname "$0")/lib.sh"
addr=${KUBE_ADDR:-127.0.0.1}
port=${KUBE_PORT:-16443}

# identity NAME SUBJECT [SAN]: a certificate signed by the CA, and a kubeconfig that uses it.
identity() {
  openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 -subj "$2" \
    -CA ca.crt -CAkey ca.key -keyout "$1.key" -out "$1.crt" -addext basicConstraints=CA:FALSE \
    ${3:+-addext "subjectAltName=$3"} 2>>openssl.log
  (umask 077; cat >"$1.kubeconfig") <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "lab",
 "clusters": [{"name": "lab", "cluster": {"server": "https://$addr:$port", "certificate-authority": "$dir/ca.crt"}}],
 "users": [{"name": "lab", "user": {"client-certificate": "$dir/$1.crt", "client-key": "$dir/$1.key"}}],
 "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}]}
END
}

down() {
  stop apiserver
  stop etcd
}

create_certificates() {
  openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=lab-ca -keyout ca.key -out ca.crt 2>openssl.log
  openssl genrsa -out sa.key 2048
  identity server /CN=kube-apiserver "IP:$addr,DNS:localhost,DNS:kubernetes.default.svc"
  identity admin /O=system:masters/CN=admin
  identity node /O=system:nodes/CN=system:node:node1
}

start_etcd() {
  # etcd wants host:port even for unix sockets, which it creates in the working directory.
  spawn etcd etcd --data-dir etcd --listen-client-urls unix://etcd-client:0 \
    --advertise-client-urls unix://etcd-client:0 --listen-peer-urls unix://etcd-peer:0
  wait_for 20 test -S etcd-client:0
}

start_api_server() {
  spawn apiserver kube-apiserver --etcd-servers "unix://$dir/etcd-client:0" \
    --bind-address "$addr" --advertise-address "$addr" --secure-port "$port" \
    --endpoint-reconciler-type none --service-cluster-ip-range 10.96.0.0/24 \
    --tls-cert-file server.crt --tls-private-key-file server.key --client-ca-file ca.crt \
    --kubelet-client-certificate admin.crt --kubelet-client-key admin.key \
    --authorization-mode Node,RBAC --enable-admission-plugins NodeRestriction --allow-privileged \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file sa.key --service-account-signing-key-file sa.key
  export KUBECONFIG=$dir/admin.kubeconfig KUBECACHEDIR=$dir/cache
  wait_for 90 kubectl get --raw /readyz
}

up() {
  down
  trap down EXIT
  cd "$dir"
  rm -rf etcd etcd-client:0 etcd-peer:0
  create_certificates
  start_etcd
  start_api_server
  # Pods are refused without this account, which the controller manager would normally create.
  wait_for 20 kubectl create serviceaccount default
  trap - EXIT
}

case ${1:-} in
  up) use_dir "${2:-}"; up ;;
  down) use_dir "${2:-}"; down ;;
  *) die "usage: up DIR | down DIR" ;;
esac
