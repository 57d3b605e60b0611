package testbed

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"
)

// EtcdOneThread is for [Spec.Args]. It runs etcd with GOMAXPROCS=1, as on a small machine.
// A leader that is thawed then acts on its timers before it reads the network.
const EtcdOneThread = "GOMAXPROCS=1"

type etcdServer struct{}

func (etcdServer) config(*Node) []string { return nil }

func (etcdServer) command(n *Node) []string {
	s := n.setup
	peerURL := func(n *Node) string { return fmt.Sprintf("http://%s:%d", n.host.ip(), n.ports[1]) }
	var members []string
	for _, m := range s.Nodes {
		members = append(members, m.Name+"="+peerURL(m))
	}
	tick := cmp.Or(s.Spec.Tick, 50*time.Millisecond).Milliseconds()
	cmd := []string{
		s.release.program, "--name=" + n.Name, "--data-dir=data/etcd", "--logger=zap",
		fmt.Sprintf("--listen-client-urls=%s%s:%d", etcdScheme(n), n.bind(), n.ports[0]),
		"--advertise-client-urls=" + etcdScheme(n) + n.Announced,
		fmt.Sprintf("--listen-peer-urls=http://%s:%d", n.bind(), n.ports[1]),
		"--initial-advertise-peer-urls=" + peerURL(n),
		"--initial-cluster=" + strings.Join(members, ","),
		fmt.Sprint("--heartbeat-interval=", tick), fmt.Sprint("--election-timeout=", 10*tick),
		"--bcrypt-cost=4", // a login takes a millisecond of CPU, not eighty
	}
	if s.Spec.TLS {
		cmd = append(cmd, "--client-cert-auth", "--trusted-ca-file=ca.pem", "--cert-file=server.pem", "--key-file=server.pem")
	}
	for _, arg := range s.Spec.Args {
		if arg == EtcdOneThread {
			cmd = append([]string{"env", arg}, cmd...)
		} else {
			cmd = append(cmd, arg)
		}
	}
	return cmd
}

// RestartEtcd is [Node.Restart] with more flags. It waits only until the member
// answers, so it also works on one that has an alarm.
func (n *Node) RestartEtcd(ctx context.Context, flags ...string) error {
	return n.replaceEtcd(ctx, append(n.server.command(n), flags...))
}

// BecomeEtcdProxy replaces the member with etcd's grpc-proxy, which serves at the
// same address and forwards to target. Both must be set-ups of one member, without TLS.
func (n *Node) BecomeEtcdProxy(ctx context.Context, target *Node, flags ...string) error {
	return n.replaceEtcd(ctx, slices.Concat([]string{
		n.setup.release.program, "grpc-proxy", "start", "--endpoints=" + target.Announced, "--data-dir=data/proxy",
		fmt.Sprintf("--listen-addr=%s:%d", n.bind(), n.ports[0]), "--advertise-client-url=" + n.Announced,
	}, flags))
}

func (n *Node) replaceEtcd(ctx context.Context, cmd []string) error {
	if err := n.Kill(ctx); err != nil {
		return err
	}
	n.running.Store(true)
	if err := n.sh(ctx, launchScript, cmd...); err != nil {
		return err
	}
	return poll(ctx, func(ctx context.Context) error {
		_, err := etcdGet(ctx, n, "/metrics")
		return err
	})
}

func etcdScheme(n *Node) string {
	if n.setup.Spec.TLS {
		return "https://"
	}
	return "http://"
}

func (etcdServer) client(n *Node) []string {
	if n.setup.Spec.Password {
		return append(etcdctl(n), "--user=root:"+Password)
	}
	return etcdctl(n)
}

func etcdctl(n *Node) []string {
	cmd := []string{"etcdctl", "--dial-timeout=10s", "--endpoints=" + etcdScheme(n) + n.Announced}
	if n.setup.Spec.TLS {
		cmd = append(cmd, "--cacert=ca.pem", "--cert=server.pem", "--key=server.pem")
	}
	return cmd
}

// enableEtcdAuth adds root, and an ordinary user who may read and write all keys.
func (s *Setup) enableEtcdAuth(ctx context.Context) error {
	if !s.Spec.Password {
		return nil
	}
	return s.Nodes[0].sh(ctx, `set -e; user=$1 password=$2; shift 2
		"$@" user add "root:$password"
		"$@" user add "$user:$password"
		"$@" role add "$user"
		"$@" role grant-permission "$user" readwrite "" --prefix
		"$@" user grant-role "$user" "$user"
		"$@" auth enable`, append([]string{Username, Password}, etcdctl(s.Nodes[0])...)...)
}

var etcdVersion = regexp.MustCompile(`etcd_server_version\{server_version="(.*?)"`)

func (etcdServer) probe(ctx context.Context, n *Node) (status, error) {
	if _, err := etcdGet(ctx, n, "/health"); err != nil {
		return status{}, err
	}
	metrics, err := etcdGet(ctx, n, "/metrics")
	if err != nil {
		return status{}, err
	}
	st := status{leader: strings.Contains(metrics, "\netcd_server_is_leader 1\n")}
	if m := etcdVersion.FindStringSubmatch(metrics); m != nil {
		st.version = m[1]
	}
	return st, nil
}

func etcdGet(ctx context.Context, n *Node, path string) (string, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, etcdScheme(n)+n.Addr+path, nil)
	if err != nil {
		return "", err
	}
	transport := &http.Transport{DialContext: n.setup.Dial, TLSClientConfig: n.setup.TLSConfig(), DisableKeepAlives: true}
	defer transport.CloseIdleConnections()
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s: %s", path, resp.Status, body)
	}
	return string(body), err
}
