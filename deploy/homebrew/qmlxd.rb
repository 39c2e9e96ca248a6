# `make release` fills in the addresses and the checksum, and writes dist/qmlxd.rb for a tap.
class Qmlxd < Formula
  include Language::Python::Virtualenv

  desc "Serve many coding agents from one local MLX model"
  homepage "@HOMEPAGE@"
  url "@URL@"
  sha256 "@SHA256@"
  license "Apache-2.0"

  depends_on arch: :arm64
  depends_on macos: :sonoma
  depends_on "python@3.15"

  preserve_rpath

  def install
    virtualenv_create(libexec, "python3.15", system_site_packages: false)
    # Dependencies come only as wheels. MLX publishes no source archive, and macOS 27 refuses to load some Rust
    # libraries that were linked with its own SDK (rust-lang/rust#157750).
    system "python3.15", "-m", "pip", "--python=#{libexec}/bin/python",
           "install", "--only-binary=:all:", "#{buildpath}[vlm]"
    shield_install_names
    bin.install_symlink libexec/"bin/qmlxd", libexec/"bin/qmlxctl"
    pkgshare.install "tools/scripted_model.py", "tools/scripted_template.jinja" # for the test
  end

  # Homebrew makes each library's install name a long absolute path. A wheel's library may have no room for that, and
  # an extension of MLX finds libmlx by its old name (jundot/omlx#2233). `preserve_rpath` spares the names that start
  # with @rpath, so the others get one too. Those libraries are loaded by path, and never by name.
  def shield_install_names
    libexec.glob("lib/**/*.{dylib,so}", File::FNM_DOTMATCH).each do |library|
      next if library.symlink? || !library.file?

      name = MachO.open(library.to_s).dylib_id
      next if name.nil? || name.start_with?("@rpath")

      MachO::Tools.change_dylib_id(library.to_s, "@rpath/#{File.basename(name)}")
      MachO.codesign!(library.to_s)
    rescue MachO::NotAMachOError
      next # a wheel may hold other systems' libraries too
    end
  end

  # There is no `service` block: `brew services` would start a second daemon, without the flags and key of the first.
  def caveats
    <<~EOS
      qmlxd has a launchd service of its own, in place of `brew services`:
        qmlxctl service install     # start it now, and at every login
        qmlxctl service restart     # after each upgrade
        qmlxctl service uninstall   # before `brew uninstall`
    EOS
  end

  test do
    ENV["QMLXD_HOME"] = testpath.to_s
    ENV["QMLXD_DEVICE"] = "cpu" # a test's sandbox may have no GPU
    assert_equal "qmlxd #{version}\n", shell_output("#{bin}/qmlxd --version")
    assert_match "#{opt_libexec}/bin/python<", shell_output("#{bin}/qmlxctl service install --dry-run")
    system libexec/"bin/python", "-c", "import cv2, llguidance, mlx_vlm, PIL.Image, pypdfium2"

    system libexec/"bin/python", pkgshare/"scripted_model.py", testpath/"model"
    (testpath/"request.json").write '{"messages": [{"role": "user", "content": "CUE_HELLO"}]}'
    port = free_port
    daemon = spawn (bin/"qmlxd").to_s, "serve", (testpath/"model").to_s, "--port", port.to_s
    begin
      curl = "curl --silent --fail --retry 120 --retry-delay 1 --retry-connrefused"
      reply = shell_output("#{curl} --data @request.json http://127.0.0.1:#{port}/v1/chat/completions")
      assert_equal "Hello there.", JSON.parse(reply).dig("choices", 0, "message", "content")
    ensure
      Process.kill "TERM", daemon
      Process.wait daemon
    end
  end
end
