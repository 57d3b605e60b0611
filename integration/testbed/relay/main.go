// Command relay makes a node's peers seem far away, on kernels that have no netem.
// Each argument is ADDRESS=ROUND_TRIP. It prints the nftables rules that send
// root's connections to those addresses through it, so it must not run as root.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/dlock/dlock/internal/faultnet"
)

func main() {
	rules := "table ip distance {\nchain out {\ntype nat hook output priority -100;\n"
	for _, arg := range os.Args[1:] {
		peer, text, _ := strings.Cut(arg, "=")
		roundTrip, err := time.ParseDuration(text)
		if err != nil {
			log.Fatal(err)
		}
		proxy := faultnet.New(dialPatiently)
		proxy.Delay(roundTrip/2, roundTrip/2)
		local, err := proxy.Listen(peer)
		if err != nil {
			log.Fatal(err)
		}
		far, near := netip.MustParseAddrPort(peer), netip.MustParseAddrPort(local)
		rules += fmt.Sprintf("meta skuid 0 ip daddr %s tcp dport %d redirect to :%d\n", far.Addr(), far.Port(), near.Port())
	}
	fmt.Println(rules + "}\n}")
	os.Stdout.Close()
	select {} // it ends with its container
}

// dialPatiently retries for the server, which takes the relay's accept for its peer's.
// A ZooKeeper follower dials a new leader before that listens, and counts on trying again.
func dialPatiently(ctx context.Context, network, addr string) (net.Conn, error) {
	return backoff.Retry(ctx, func() (net.Conn, error) {
		return (&net.Dialer{Timeout: time.Second}).DialContext(ctx, network, addr)
	}, backoff.WithBackOff(backoff.NewConstantBackOff(100*time.Millisecond)), backoff.WithMaxElapsedTime(time.Second))
}
