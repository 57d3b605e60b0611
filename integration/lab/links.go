package lab

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/dlock/dlock/integration/testbed"
	"github.com/dlock/dlock/internal/faultnet"
)

// links are the network between one site's client and each server.
type links struct {
	site    int
	proxies map[*testbed.Node]*faultnet.Proxy
}

func newLinks(bed *testbed.Setup, site int) *links {
	l := &links{site, map[*testbed.Node]*faultnet.Proxy{}}
	for _, n := range everyNode(bed) {
		l.proxies[n] = faultnet.New(greeting(bed.DialDirect))
	}
	l.heal(everyNode(bed))
	return l
}

func (l *links) affect(fault func(*faultnet.Proxy), nodes []*testbed.Node) {
	for _, n := range nodes {
		fault(l.proxies[n])
	}
}

// heal leaves only the distance.
func (l *links) heal(nodes []*testbed.Node) {
	for _, n := range nodes {
		l.proxies[n].Heal()
		l.proxies[n].Delay(n.RoundTrip(l.site)/2, n.RoundTrip(l.site)/2)
	}
}

// routes maps each server's addresses to a port of its proxy, for another process.
func (l *links) routes() (map[string]string, error) {
	routes := map[string]string{}
	for n, proxy := range l.proxies {
		addr, err := proxy.Listen(n.Addr)
		if err != nil {
			return nil, err
		}
		routes[n.Addr], routes[n.Announced] = addr, addr
	}
	return routes, nil
}

func (l *links) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	for n, proxy := range l.proxies {
		if addr == n.Addr || addr == n.Announced {
			return greeted(proxy.Dial)(ctx, network, addr)
		}
	}
	return nil, fmt.Errorf("%s is not one of the set-up's servers", addr)
}

func (l *links) close() {
	for _, proxy := range l.proxies {
		proxy.Close()
	}
}

// greeting and greeted stand in for TCP's handshake, as one byte that crosses the proxy.
// Without it a dial would succeed on a silent link, which no client expects.
func greeting(dial faultnet.DialFunc) faultnet.DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return greeter{conn, io.MultiReader(strings.NewReader("!"), conn)}, nil
	}
}

type greeter struct {
	net.Conn
	replies io.Reader
}

func (g greeter) Read(b []byte) (int, error) { return g.replies.Read(b) }

func greeted(dial faultnet.DialFunc) faultnet.DialFunc {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		open := context.AfterFunc(ctx, func() { conn.Close() })
		if _, err := conn.Read(make([]byte, 1)); !open() || err != nil {
			conn.Close()
			return nil, &net.OpError{Op: "dial", Net: network, Err: cmp.Or(ctx.Err(), error(syscall.ECONNREFUSED))}
		}
		return conn, nil
	}
}

func everyNode(bed *testbed.Setup) []*testbed.Node { return slices.Concat(bed.Nodes, bed.Sentinels) }

func without(nodes []*testbed.Node, drop ...*testbed.Node) []*testbed.Node {
	return slices.DeleteFunc(slices.Clone(nodes), func(n *testbed.Node) bool { return slices.Contains(drop, n) })
}
