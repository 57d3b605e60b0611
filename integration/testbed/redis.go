package testbed

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

type redisServer struct{}

func (redisServer) config(n *Node) []string {
	s := n.setup
	lines := append(redisListen(n), "dir data", `save ""`, "repl-diskless-sync-delay 0",
		"rdb-del-sync-files yes") // or a replica would restart from its last full sync
	if s.Spec.Fsync {
		lines = append(lines, "appendonly yes", "appendfsync always")
	}
	if s.Spec.Password {
		lines = append(lines, "masteruser "+Username, "masterauth "+Password)
	}
	if s.Spec.Kind == Sentinel && n != s.Nodes[0] {
		lines = append(lines, fmt.Sprintf("replicaof %s %d", s.Nodes[0].host.ip(), s.Nodes[0].ports[0]))
	}
	if s.Spec.Kind == Cluster {
		lines = append(lines, "cluster-enabled yes", "cluster-config-file ../nodes.conf",
			"cluster-announce-ip "+n.host.ip(), fmt.Sprint("cluster-port ", n.ports[1]))
	}
	return append(lines, s.Spec.Config...)
}

// redisListen is the configuration that Redis and sentinels share.
func redisListen(n *Node) []string {
	lines := []string{"bind " + n.bind(), "protected-mode no"}
	if user, password := redisLogin(n); user != "" {
		lines = append(lines, "user default off ~* &* +@all", // AOF replay needs its rights
			fmt.Sprintf("user %s on >%s ~* &* +@all", user, password))
	}
	if !n.setup.Spec.TLS {
		return append(lines, fmt.Sprint("port ", n.ports[0]))
	}
	return append(lines, "port 0", fmt.Sprint("tls-port ", n.ports[0]), "tls-replication yes", "tls-cluster yes",
		"tls-ca-cert-file ../ca.pem", "tls-cert-file ../server.pem", "tls-key-file ../server.pem")
}

func redisLogin(n *Node) (user, password string) {
	switch {
	case !n.setup.Spec.Password:
		return "", ""
	case slices.Contains(n.setup.Sentinels, n):
		return SentinelUsername, SentinelPassword
	}
	return Username, Password
}

func (redisServer) command(n *Node) []string {
	return append([]string{n.setup.release.program, "server.conf"}, n.setup.Spec.Args...)
}

func (redisServer) client(n *Node) []string {
	cmd := []string{"redis-cli", "-e", "-h", loopback, "-p", strconv.Itoa(n.ports[0])}
	if user, password := redisLogin(n); user != "" {
		cmd = append(cmd, "--no-auth-warning", "--user", user, "--pass", password)
	}
	if n.setup.Spec.TLS {
		cmd = append(cmd, "--tls", "--cacert", "ca.pem", "--cert", "server.pem", "--key", "server.pem")
	}
	return cmd
}

func (redisServer) probe(ctx context.Context, n *Node) (status, error) {
	info, err := n.redis(ctx, "INFO").Text()
	if err != nil {
		return status{}, err
	}
	if field(info, "loading") == "1" {
		return status{}, errors.New("loading its data")
	}
	st := status{version: field(info, "redis_version"), leader: field(info, "role") == "master"}
	if v := field(info, "valkey_version"); v != "" {
		st.version = "valkey-" + v
	}
	return st, nil
}

// redis sends one command on a connection of its own. It dials first, because
// go-redis would log a failure and redial in the background.
func (n *Node) redis(ctx context.Context, args ...any) *redis.Cmd {
	conn, err := n.dial(ctx)
	if err != nil {
		return redis.NewCmdResult(nil, err)
	}
	defer conn.Close()
	user, password := redisLogin(n)
	client := redis.NewClient(&redis.Options{
		Addr: n.Addr, Username: user, Password: password,
		Dialer:   func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		Protocol: 2, MaxRetries: -1, DisableIdentity: true, ContextTimeoutEnabled: true,
	})
	defer client.Close()
	return client.Do(ctx, args...)
}

// field returns the value of the line "name:value", or "" if there is none.
func field(text, name string) string {
	for line := range strings.Lines(text) {
		if value, ok := strings.CutPrefix(line, name+":"); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}
