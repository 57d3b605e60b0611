package testbed

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"os"
	"slices"
)

// RotateCertificates moves the servers and the files of [Setup.TLSFiles] to a new
// authority, restarting one node at a time. A client that reads those files again can
// reach a node throughout, and one that does not can reach none afterwards. The nodes
// must not speak TLS to each other, and no other method may run meanwhile.
func (s *Setup) RotateCertificates(ctx context.Context) error {
	old := s.certs
	if old == nil || s.Spec.Kind == Sentinel || s.Spec.Kind == Cluster {
		return errors.New("rotating certificates needs Spec.TLS, and is not for Sentinel or Cluster")
	}
	if err := s.issueCertificates(); err != nil {
		return err
	}
	// The new files wait in their own folder. Clients go on reading the old one.
	_, certFile, keyFile := s.TLSFiles()
	cert, err1 := os.ReadFile(certFile)
	key, err2 := os.ReadFile(keyFile)
	err3 := s.certs.folder.close(ctx)
	s.certs.folder = old.folder
	caFile, certFile, keyFile := s.TLSFiles()
	if err := errors.Join(err1, err2, err3, os.WriteFile(caFile, []byte(old.ca+s.certs.ca), 0o600)); err != nil {
		return err
	}

	// The testbed's own probes must reach the nodes of both authorities.
	final := s.certs.config
	s.certs.config = &tls.Config{
		RootCAs: x509.NewCertPool(), ServerName: ServerName,
		Certificates: slices.Concat(old.config.Certificates, final.Certificates),
	}
	s.certs.config.RootCAs.AppendCertsFromPEM([]byte(old.ca + s.certs.ca))
	defer func() { s.certs.config = final }()

	for i, n := range s.Nodes {
		err := errors.Join(n.WriteFile(ctx, "ca.pem", s.certs.ca), n.WriteFile(ctx, "server.pem", s.certs.server), n.Restart(ctx), s.Ready(ctx))
		if i == 0 {
			err = errors.Join(err, os.WriteFile(certFile, cert, 0o600), os.WriteFile(keyFile, key, 0o600))
		}
		if err != nil {
			return err
		}
	}
	return os.WriteFile(caFile, []byte(s.certs.ca), 0o600)
}
