#!/bin/bash
# Has a real API server validate dist/kubernetes.yaml. There is no node, so no container runs. It needs root.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
"$root/tests/support/install-conda.sh" "$root/target/kubernetes" \
    kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16
source "$root/tests/clusters/isolate.sh"
export PATH=$root/target/kubernetes/bin:$PATH HOME=$work KUBECONFIG=$work/kubeconfig
manifest=$root/dist/kubernetes.yaml
cd "$work"

token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens
openssl genrsa -out accounts.key 2048 2>/dev/null
etcd --data-dir etcd --listen-client-urls http://127.0.0.1:2379 \
    --advertise-client-urls http://127.0.0.1:2379 &>etcd.log &
kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates --bind-address 127.0.0.1 \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 \
    --token-auth-file tokens --authorization-mode RBAC --service-account-issuer https://localhost \
    --service-account-key-file accounts.key --service-account-signing-key-file accounts.key &>api.log &
kubectl() {
    command kubectl --server https://127.0.0.1:6443 --certificate-authority certificates/apiserver.crt \
        --token "$token" --namespace test "$@"
}
await kubectl get --raw /readyz
kubectl version

kubectl create namespace test
kubectl label namespace test pod-security.kubernetes.io/enforce=restricted
kubectl create serviceaccount default

# Each change to the manifest must be refused in these words, or the check below would prove nothing.
refuses() {
    if sed "$1" "$manifest" | kubectl apply --validate=strict -f - &>refusal.log; then fail "$1 was accepted"; fi
    grep -q "$2" refusal.log || fail "$1 was refused for another reason"
    echo "refused as it should be: $1"
}
refuses s/restartPolicy/restartPolicie/ 'unknown field'
refuses 's,gpu: 1,gpu: 0.5,' 'must be an integer'
refuses 's/Escalation: false/Escalation: true/' 'violates PodSecurity'

kubectl apply --validate=strict --warnings-as-errors -f "$manifest" || fail "the manifest was refused"
[[ $(kubectl get pod evenbeat -o 'jsonpath={.status.qosClass}') == Guaranteed ]] ||
    fail "the pod would get no cores of its own"
echo "the manifest is valid, under the restricted standard of pod security"
