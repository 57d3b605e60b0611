package testbed

import (
	"context"
	"errors"
	"fmt"
	"time"
)

var relay = newTool("go", "build", "-C", "relay", "-buildvcs=false", "-gcflags=all=-dwarf=false", "-ldflags=-s -w", "-o")

// RoundTrip returns the distance from a site of [Spec.Sites] to the node.
func (n *Node) RoundTrip(site int) time.Duration {
	sites := n.setup.Spec.Sites
	if sites == nil {
		return 0
	}
	return sites[site][(n.id-1)%len(sites)]
}

// distance delays what the node and its peers say to each other.
func (n *Node) distance(ctx context.Context) error {
	s := n.setup
	if s.Spec.Sites == nil || !s.Spec.Kind.consensus() {
		return nil
	}
	if s.Local || s.Spec.HostNetwork {
		return fmt.Errorf("sites need containers with addresses of their own: %w", errors.ErrUnsupported)
	}
	var routes []string
	for _, peer := range s.Nodes {
		for _, port := range peer.ports[1:] {
			if peer != n {
				routes = append(routes, fmt.Sprintf("%s:%d=%v", peer.host.ip(), port, n.RoundTrip((peer.id-1)%len(s.Spec.Sites))))
			}
		}
	}
	if err := n.install(ctx, "relay", relay); err != nil {
		return err
	}
	return n.sh(ctx, `mkfifo rules
		setsid setpriv --reuid=1 ./relay "$@" >rules 2>>log </dev/null &
		nft -f - <rules && nft list table ip distance`, routes...)
}
